/* Tells the library where the program made each call, and where it is now.
 *
 * Both are the innermost frame of the user's own, or failing that of an installed package other
 * than PyTorch and this one. */
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/site_cache.h"
#include "base/text.h"
#include "python/native/frames.h"

enum { TRIES = 20, MOST_FRAME_BYTES = 512, NOTE_BYTES = 64 };

struct thread {
    const PyThreadState *state;
    pid_t id;
};

static __typeof__(gradbus_site) *add_site;
static uint32_t unknown_site;
static struct site_cache user_sites, package_sites;
static struct site_cache file_owners; /* never OWNER_USER, whose code may come and go */

static struct thread main_thread;
/* The last to have made a call from the program's code. A torn copy only fails to be read. */
static const PyThreadState *_Atomic calling_state;
static _Atomic pid_t calling_id;
/* For calls that this thread makes on another's behalf. */
static _Thread_local uint32_t lent_site;

/* 0 for a frame that has no line. */
COLD static uint32_t record_site(const struct python_frame *frame, struct site_cache *cache,
                                 uint64_t fingerprint) {
    char path[FRAME_PATH_BYTES];
    char text[FRAME_PATH_BYTES + 16];
    int line = frame_line(NULL, frame);
    if (!line)
        return 0;
    frame_path(NULL, frame, path);
    snprintf(text, sizeof text, "%s:%d", basename(path), line);
    uint32_t site = add_site(text);
    site_cache_add(cache, fingerprint, site);
    return site;
}

COLD static enum owner record_owner(const struct python_frame *frame) {
    char path[FRAME_PATH_BYTES];
    frame_path(NULL, frame, path);
    enum owner owner = frames_owner_of(path);
    if (owner != OWNER_USER)
        site_cache_add(&file_owners, frame_file_key(frame), owner);
    return owner;
}

/* The thread's frames must stand still. 0 if none of them is the program's. */
static uint32_t find_site_in(const PyThreadState *thread) {
    struct python_frame packaged = {0};
    struct python_frame frame;
    for (const char *at = frames_innermost(NULL, thread); at; at = frame.previous) {
        frames_read(NULL, at, &frame);
        if (!frame.code)
            continue;
        enum owner owner = (enum owner)site_cache_find(&file_owners, frame_file_key(&frame));
        if (owner == OWNER_USER) {
            uint64_t fingerprint = frame_fingerprint(&frame);
            uint32_t site = site_cache_find(&user_sites, fingerprint);
            if (!site && (owner = record_owner(&frame)) == OWNER_USER)
                site = record_site(&frame, &user_sites, fingerprint);
            if (site)
                return site;
        }
        if (owner == OWNER_PACKAGE && !packaged.code)
            packaged = frame;
    }
    if (!packaged.code)
        return 0;
    uint64_t fingerprint = frame_fingerprint(&packaged);
    uint32_t site = site_cache_find(&package_sites, fingerprint);
    return site ? site : record_site(&packaged, &package_sites, fingerprint);
}

static uint32_t find_own_site(const PyThreadState *thread) {
    uint32_t site = find_site_in(thread);
    if (site && atomic_load_explicit(&calling_state, memory_order_relaxed) != thread) {
        calling_id = gettid();
        calling_state = thread;
    }
    return site;
}

static uint32_t find_site(void) {
    const PyThreadState *thread = PyGILState_GetThisThreadState();
    if (!thread)
        return 0;
    uint32_t site = find_own_site(thread);
    return site ? site : lent_site ? lent_site : unknown_site;
}

struct stack {
    char *frames;
    size_t capacity, length, omitted;
    char last[MOST_FRAME_BYTES];
    size_t repeats; /* of that frame, which have yet to be noted */
    char place[MOST_FRAME_BYTES];
    enum owner owner; /* of the place */
    bool awaits_gpu;
};

static void describe(char to[static MOST_FRAME_BYTES], const char *path, int line,
                     const char *function) {
    char raw[2 * FRAME_PATH_BYTES + 32];
    snprintf(raw, sizeof raw, "%s:%d in %s", path, line, function);
    text_defuse(to, raw, MOST_FRAME_BYTES);
}

static void note_repeats(struct stack *stack) {
    if (stack->repeats)
        stack->length +=
            (size_t)sprintf(stack->frames + stack->length, "\n%zu more call%s like the last",
                            stack->repeats, stack->repeats > 1 ? "s" : "");
    stack->repeats = 0;
}

static void add_line(struct stack *stack, const char *text) {
    if (!stack->omitted && strcmp(text, stack->last) == 0) {
        stack->repeats++;
        return;
    }
    note_repeats(stack);
    text_copy(stack->last, text, sizeof stack->last);
    if (stack->omitted || stack->length + strlen(text) + (size_t)2 * NOTE_BYTES > stack->capacity)
        stack->omitted++;
    else
        stack->length += (size_t)sprintf(stack->frames + stack->length, "\n%s", text);
}

static bool add_frame(struct frame_pipe *pipe, const struct python_frame *frame,
                      struct stack *stack) {
    char path[FRAME_PATH_BYTES];
    char function[FRAME_PATH_BYTES];
    char text[MOST_FRAME_BYTES];
    frame_path(pipe, frame, path);
    frame_function(pipe, frame, function);
    int line = frame_line(pipe, frame);
    if (!line || strcmp(path, "<shim>") == 0)
        return *path != '\0';
    enum owner owner = frames_owner_of(path);
    if (!stack->length)
        stack->awaits_gpu = strcmp(function, "synchronize") == 0 &&
                            (strstr(path, "/torch/cuda/") || strstr(path, "/torch/accelerator/"));
    if (!stack->length || owner < stack->owner) {
        describe(stack->place, basename(path), line, function);
        stack->owner = owner;
    }
    describe(text, path, line, function);
    add_line(stack, text);
    return true;
}

/* False if the frames have changed under the reader. */
static bool read_frames(struct frame_pipe *pipe, const PyThreadState *thread, struct stack *stack) {
    struct python_frame frame;
    const char *at = frames_innermost(pipe, thread);
    for (int depth = 0; at && depth < MOST_PYTHON_FRAMES; depth++, at = frame.previous)
        if (!frames_read(pipe, at, &frame) || (frame.code && !add_frame(pipe, &frame, stack)))
            return false;
    note_repeats(stack);
    if (stack->omitted)
        sprintf(stack->frames + stack->length, "\n%s%zu more calls", at ? "over " : "",
                stack->omitted);
    return stack->length > 0;
}

static bool write_stack(const PyThreadState *thread, char *text, size_t capacity, int *awaits_gpu) {
    struct frame_pipe pipe;
    if (capacity < (size_t)2 * MOST_FRAME_BYTES || !frame_pipe_open(&pipe))
        return false;
    struct stack stack;
    bool is_read = false;
    for (int attempt = 0; attempt < TRIES && !is_read; attempt++) {
        stack = (struct stack){text + MOST_FRAME_BYTES, capacity - MOST_FRAME_BYTES};
        is_read = read_frames(&pipe, thread, &stack);
    }
    frame_pipe_close(&pipe);
    if (is_read)
        memmove(stpcpy(text, stack.place), stack.frames, strlen(stack.frames) + 1);
    *awaits_gpu = is_read && stack.awaits_gpu;
    return is_read;
}

static int read_stack(char *text, size_t capacity, int *awaits_gpu) {
    const struct thread threads[] = {{calling_state, calling_id}, main_thread};
    for (const struct thread *thread = threads; thread < threads + ARRAY_LENGTH(threads); thread++)
        if (thread->state && syscall(SYS_tgkill, getpid(), thread->id, 0) == 0 &&
            write_stack(thread->state, text, capacity, awaits_gpu))
            return thread->id;
    return 0;
}

static int note_main_thread(UNUSED void *nothing) {
    main_thread = (struct thread){PyThreadState_Get(), gettid()};
    return 0;
}

static void on_fork(void) {
    main_thread = (struct thread){PyGILState_GetThisThreadState(), gettid()};
    calling_state = NULL;
}

static uint32_t find_no_site(void) {
    return unknown_site;
}

PyObject *sites_install(UNUSED PyObject *module, PyObject *arguments) {
    PyObject *addresses[2];
    int can_read;
    if (!PyArg_ParseTuple(arguments, "O!O!p", &PyLong_Type, &addresses[0], &PyLong_Type,
                          &addresses[1], &can_read))
        return NULL;
    __typeof__(gradbus_locate_with) *locate_with = PyLong_AsVoidPtr(addresses[0]);
    __typeof__(gradbus_site) *site = PyLong_AsVoidPtr(addresses[1]);
    unknown_site = site(NULL);
    if (can_read) {
        add_site = site;
        Py_AddPendingCall(note_main_thread, NULL);
        pthread_atfork(NULL, NULL, on_fork);
    }
    locate_with(can_read ? find_site : find_no_site, can_read ? read_stack : NULL);
    Py_RETURN_NONE;
}

PyObject *sites_here(UNUSED PyObject *module, UNUSED PyObject *nothing) {
    const PyThreadState *thread = PyThreadState_Get();
    uint32_t site = add_site ? find_own_site(thread) : 0;
    /* Autograd's threads work for a backward() in the main thread, which cannot move while this one
     * has the GIL. */
    if (!site && !lent_site && add_site && main_thread.state)
        site = find_site_in(main_thread.state);
    return PyLong_FromUnsignedLong(site ? site : lent_site);
}

PyObject *sites_lend(UNUSED PyObject *module, PyObject *site) {
    uint32_t before = lent_site;
    unsigned long number = PyLong_AsUnsignedLong(site);
    if (PyErr_Occurred())
        return NULL;
    lent_site = (uint32_t)number;
    return PyLong_FromUnsignedLong(before);
}

PyObject *sites_read_own_stack(UNUSED PyObject *module, UNUSED PyObject *nothing) {
    char text[16 * MOST_FRAME_BYTES];
    int awaits_gpu;
    return PyBytes_FromString(
        write_stack(PyThreadState_Get(), text, sizeof text, &awaits_gpu) ? text : "");
}
