/* Modules and launches. Whatever the image holds, the kernels are those of kernels.h. */
#include <setjmp.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/cudasim/call.h"
#include "tests/cudasim/kernels.h"
#include "tests/cudasim/settings.h"
#include "tests/cudasim/stream.h"

enum { MOST_THREADS_PER_BLOCK = 1024, STALL_NAP_US = 1000 };

struct module {
    struct handle handle;
    struct list functions;
};

struct function {
    struct handle handle;
    struct list link;
    const struct sim_kernel *kernel;
};

struct launch {
    struct work work;
    const struct sim_kernel *kernel;
    uint32_t blocks, threads_per_block;
    CUresult fault;
    alignas(max_align_t) char parameter[];
};

static struct module *module_get(CUmodule value) {
    return CONTAINER_OF(handle_get(value, HANDLE_MODULE), struct module, handle);
}

CUresult cuModuleLoadData(CUmodule *value, const void *image) {
    static const uint32_t fatbin_magic = 0xba55ed50;
    ENTER();
    struct context *context = context_current();
    if (memcmp(image, &fatbin_magic, sizeof fatbin_magic) != 0)
        return CUDA_ERROR_INVALID_IMAGE;
    struct module *module = record_new(sizeof *module);
    list_init(&module->functions);
    *value = handle_open(&module->handle, HANDLE_MODULE, context);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule value) {
    ENTER();
    const struct context *context = context_current();
    CHECK(module_get(value)->handle.context == context, "the module belongs to another context");
    streams_drain(context);
    struct module *module = module_get(value);
    LIST_FOR_EACH (link, &module->functions) {
        struct function *function = CONTAINER_OF(link, struct function, link);
        handle_close(&function->handle);
        free(function);
    }
    handle_close(&module->handle);
    free(module);
    return sticky_error;
}

CUresult cuModuleGetFunction(CUfunction *value, CUmodule module_value, const char *name) {
    ENTER();
    struct module *module = module_get(module_value);
    const struct sim_kernel *kernel = sim_kernel_find(name);
    if (!kernel)
        return CUDA_ERROR_NOT_FOUND;
    struct function *function = record_new(sizeof *function);
    function->kernel = kernel;
    list_append(&module->functions, &function->link);
    *value = handle_open(&function->handle, HANDLE_FUNCTION, module->handle.context);
    return CUDA_SUCCESS;
}

static bool is_stalled(void) {
    return !sticky_error && *settings.stall_path && access(settings.stall_path, F_OK) == 0;
}

static void stall(void) {
    char reached[sizeof settings.stall_path + sizeof ".reached"];
    snprintf(reached, sizeof reached, "%s.reached", settings.stall_path);
    append_line(reached, "");
    while (is_stalled())
        nap(STALL_NAP_US);
}

static _Thread_local jmp_buf kernel_end;

void sim_kernel_nap(uint32_t looks) {
    enum { LONGEST_NAP_US = 100 };
    pthread_mutex_lock(&sim_lock);
    nap(MIN(looks, (uint32_t)LONGEST_NAP_US));
    bool has_faulted = sticky_error != CUDA_SUCCESS;
    pthread_mutex_unlock(&sim_lock);
    if (has_faulted)
        longjmp(kernel_end, 1);
}

static void run_launch(struct work *work) {
    const struct launch *launch = CONTAINER_OF(work, struct launch, work);
    if (is_stalled())
        stall();
    if (!sticky_error)
        sticky_error = launch->fault;
    if (sticky_error)
        return;
    pthread_mutex_unlock(&sim_lock);
    if (!setjmp(kernel_end))
        launch->kernel->run(launch->parameter, launch->blocks, launch->threads_per_block);
    pthread_mutex_lock(&sim_lock);
}

CUresult cuLaunchKernel(CUfunction value, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream_value, void **parameters, void **extra) {
    ENTER_AS(CALL_LAUNCHING);
    struct stream *stream = stream_for_work(stream_value);
    const struct function *function =
        CONTAINER_OF(handle_get(value, HANDLE_FUNCTION), struct function, handle);
    const struct context *context = context_current();
    CHECK(function->handle.context == context, "the function belongs to another context");
    CHECK(stream->handle.context == context, "the stream belongs to another context");
    CHECK(grid_x > 0 && grid_x <= INT32_MAX && block_x > 0 && block_x <= MOST_THREADS_PER_BLOCK,
          "%u blocks of %u threads are outside the limits", grid_x, block_x);
    CHECK(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && shared_bytes == 0 &&
              parameters && !extra,
          "only one dimension, no shared memory and a list of parameters are simulated");
    struct launch *launch = record_new(sizeof *launch + function->kernel->parameter_bytes);
    *launch = (struct launch){{.run = run_launch}, function->kernel, grid_x, block_x, call.result};
    memcpy(launch->parameter, parameters[0], function->kernel->parameter_bytes);
    stream_push(stream, &launch->work);
    return sticky_error;
}
