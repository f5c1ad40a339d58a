/* Every misuse must end its process with the right message, and its legal variant must pass. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "kernels/cuda/parameters.h"
#include "tests/cudasim/fixture.h"
#include "tests/cudasim/violation.h"

static void export_and_stay(int socket) {
    start();
    CUipcMemHandle handle;
    OK(cuIpcGetMemHandle(&handle, allocate(GRANULE)));
    partner_write(socket, &handle, sizeof handle);
    pause();
}

static void import_and_stay(int socket) {
    start();
    CUipcMemHandle handle;
    CUdeviceptr first, second;
    partner_read(socket, &handle, sizeof handle);
    OK(cuIpcOpenMemHandle(&first, handle, LAZY));
    /* Closing it in one context must leave it open in the other. */
    use(1);
    OK(cuIpcOpenMemHandle(&second, handle, LAZY));
    OK(cuIpcCloseMemHandle(second));
    partner_write(socket, "", 1);
    pause();
}

static CUdeviceptr start_and_import(unsigned flags) {
    struct partner exporter = partner_new(export_and_stay);
    start();
    CUipcMemHandle handle;
    CUdeviceptr address;
    partner_read(exporter.socket, &handle, sizeof handle);
    OK(cuIpcOpenMemHandle(&address, handle, flags));
    return address;
}

/* Fills a byte behind a gate, and lets that finish unless it is to stay pending. */
static struct gate fill_later(CUdeviceptr address, bool stays_pending) {
    struct gate gate = gate_shut(NULL);
    OK(cuMemsetD8Async(address, 0, 1, NULL));
    if (!stays_pending) {
        gate_open(gate);
        OK(cuCtxSynchronize());
    }
    return gate;
}

static void host_access(bool is_illegal) {
    start();
    CUdeviceptr managed;
    OK(cuMemAllocManaged(&managed, 64, CU_MEM_ATTACH_GLOBAL));
    *(volatile char *)as_pointer(is_illegal ? allocate(64) : managed) = 1;
}

static void kernel_read_out_of_bounds(bool is_illegal) {
    start();
    OK(kernel_copy(kernel_load(), allocate(2000), allocate(1000), 1000 + is_illegal, NULL));
}

static void kernel_write_out_of_bounds(bool is_illegal) {
    start();
    OK(kernel_copy(kernel_load(), allocate(GRANULE) + GRANULE - 64, allocate(128), 64 + is_illegal,
                   NULL));
}

static void kernel_misaligned(bool is_illegal) {
    start();
    CUfunction kernel;
    kernel_load();
    OK(cuModuleGetFunction(&kernel, module, "reduce_f32_sum"));
    char *buffer = as_pointer(allocate(64) + is_illegal);
    struct cuda_parameters task = {1, 2, 1, {buffer, buffer}, .destinations = {buffer}};
    OK(cuLaunchKernel(kernel, 1, 1, 1, 256, 1, 1, 0, NULL, (void *[]){&task}, NULL));
}

static void kernel_on_pageable_memory(bool is_illegal) {
    start();
    OK(kernel_copy(kernel_load(), allocate(64),
                   is_illegal ? (uintptr_t)host_page() : gate_new().device, 64, NULL));
}

static void kernel_without_peer_access(bool is_illegal) {
    start();
    CUdeviceptr remote = allocate(64);
    OK(cuCtxEnablePeerAccess(contexts[1], 0));
    use(1);
    if (!is_illegal)
        OK(cuCtxEnablePeerAccess(contexts[0], 0));
    OK(kernel_copy(kernel_load(), allocate(64), remote, 64, NULL));
}

static void kernel_writes_read_only_memory(bool is_illegal) {
    start();
    CUdeviceptr mapped = map(physical_new(GRANULE), GRANULE);
    OK(grant(mapped, GRANULE, 0, is_illegal ? CU_MEM_ACCESS_FLAGS_PROT_READ : READ_WRITE));
    OK(kernel_copy(kernel_load(), mapped + 64, mapped, 64, NULL));
}

static void block_too_large(bool is_illegal) {
    start();
    struct cuda_parameters task = {0, 1, 1};
    OK(cuLaunchKernel(kernel_load(), 1, 1, 1, 1024 + is_illegal, 1, 1, 0, NULL, (void *[]){&task},
                      NULL));
}

static void empty_grid(bool is_illegal) {
    start();
    struct cuda_parameters task = {0, 1, 1};
    OK(cuLaunchKernel(kernel_load(), !is_illegal, 1, 1, 256, 1, 1, 0, NULL, (void *[]){&task},
                      NULL));
}

static void function_of_another_context(bool is_illegal) {
    start();
    CUfunction kernel = kernel_load();
    use(is_illegal);
    OK(kernel_copy(kernel, allocate(64), allocate(64), 64, NULL));
}

static void launch_on_stream_of_another_context(bool is_illegal) {
    start();
    CUstream stream = stream_new(0);
    use(is_illegal);
    OK(kernel_copy(kernel_load(), allocate(64), allocate(64), 64, stream));
}

static void unloaded_function(bool is_illegal) {
    start();
    CUfunction kernel = kernel_load();
    if (is_illegal)
        OK(cuModuleUnload(module));
    OK(kernel_copy(kernel, allocate(64), allocate(64), 64, NULL));
}

static void copy_out_of_bounds(bool is_illegal) {
    start();
    OK(cuMemcpyAsync(allocate(128), allocate(64), 64 + is_illegal, NULL));
}

static void copy_from_freed_memory(bool is_illegal) {
    start();
    CUdeviceptr to = allocate(64), from = allocate(64);
    if (is_illegal)
        OK(cuMemFree(from));
    OK(cuMemcpyAsync(to, from, 64, NULL));
}

static void copy_overlaps(bool is_illegal) {
    start();
    CUdeviceptr buffer = allocate(128);
    OK(cuMemcpyAsync(buffer + 64 - is_illegal, buffer, 64, NULL));
}

static void copy_without_peer_access(bool is_illegal) {
    start();
    CUdeviceptr from = allocate(64);
    use(1);
    CUdeviceptr to = allocate(64);
    OK(is_illegal ? cuMemcpyAsync(to, from, 64, NULL)
                  : cuMemcpyPeerAsync(to, contexts[1], from, contexts[0], 64, NULL));
}

static void peer_copy_names_wrong_context(bool is_illegal) {
    start();
    OK(cuMemcpyPeerAsync(allocate(64), contexts[0], allocate(64), contexts[is_illegal], 64, NULL));
}

static void fill_out_of_bounds(bool is_illegal) {
    start();
    OK(cuMemsetD8Async(allocate(64), 0, 64 + is_illegal, NULL));
}

static void no_current_context(bool is_illegal) {
    start();
    if (is_illegal)
        OK(cuCtxPopCurrent(NULL));
    allocate(64);
}

static void pop_without_push(bool is_illegal) {
    start();
    OK(cuCtxPopCurrent(NULL));
    if (!is_illegal)
        OK(cuCtxPushCurrent(contexts[1]));
    OK(cuCtxPopCurrent(NULL));
}

static void released_context(bool is_illegal) {
    start();
    OK(cuDevicePrimaryCtxRelease(!is_illegal));
    allocate(64);
}

static void memory_of_reset_context(bool is_illegal) {
    start();
    CUdeviceptr buffer = allocate(64);
    if (is_illegal)
        OK(cuDevicePrimaryCtxRelease(0));
    start();
    byte_at(buffer);
}

static void event_of_another_context(bool is_illegal) {
    start();
    CUevent event = event_new();
    use(is_illegal);
    OK(cuEventRecord(event, NULL));
}

static void destroyed_stream(bool is_illegal) {
    start();
    CUstream old = stream_new(0);
    OK(cuStreamDestroy(old));
    CUstream fresh = stream_new(0);
    OK(cuStreamQuery(is_illegal ? old : fresh));
}

static void destroyed_event(bool is_illegal) {
    start();
    CUevent event = event_new();
    if (is_illegal)
        OK(cuEventDestroy(event));
    OK(cuEventQuery(event));
}

static void released_memory_handle(bool is_illegal) {
    start();
    CUmemGenericAllocationHandle handle = physical_new(GRANULE);
    if (is_illegal)
        OK(cuMemRelease(handle));
    map(handle, GRANULE);
}

static void free_of_inner_pointer(bool is_illegal) {
    start();
    OK(cuMemFree(allocate(64) + is_illegal));
}

static void export_of_inner_pointer(bool is_illegal) {
    start();
    CUipcMemHandle handle;
    OK(cuIpcGetMemHandle(&handle, allocate(GRANULE) + is_illegal));
}

static void export_of_small_allocation(bool is_illegal) {
    start();
    CUipcMemHandle handle;
    OK(cuIpcGetMemHandle(&handle, allocate(is_illegal ? MIB : GRANULE)));
}

static void open_in_exporter(bool is_illegal) {
    struct partner exporter = partner_new(export_and_stay);
    start();
    CUipcMemHandle handle;
    CUdeviceptr address;
    partner_read(exporter.socket, &handle, sizeof handle);
    if (is_illegal)
        OK(cuIpcGetMemHandle(&handle, allocate(GRANULE)));
    OK(cuIpcOpenMemHandle(&address, handle, LAZY));
}

static void open_without_lazy_flag(bool is_illegal) {
    start_and_import(is_illegal ? 0 : LAZY);
}

static void import_used_by_another_gpu(bool is_illegal) {
    CUdeviceptr imported = start_and_import(LAZY);
    use(is_illegal);
    byte_at(imported);
}

static void close_in_another_context(bool is_illegal) {
    CUdeviceptr imported = start_and_import(LAZY);
    use(is_illegal);
    OK(cuIpcCloseMemHandle(imported));
}

static void close_under_pending_work(bool is_illegal) {
    CUdeviceptr imported = start_and_import(LAZY);
    struct gate gate = fill_later(imported, is_illegal);
    OK(cuIpcCloseMemHandle(imported));
    gate_open(gate);
}

static void free_while_imported(bool is_illegal) {
    struct partner importer = partner_new(import_and_stay);
    start();
    CUdeviceptr buffer = allocate(GRANULE);
    CUipcMemHandle handle;
    OK(cuIpcGetMemHandle(&handle, buffer));
    partner_write(importer.socket, &handle, sizeof handle);
    partner_read(importer.socket, &(char){0}, 1);
    if (!is_illegal)
        partner_kill(importer);
    OK(cuMemFree(buffer));
}

static void create_of_odd_size(bool is_illegal) {
    start();
    physical_new(is_illegal ? MIB : GRANULE);
}

static void reserve_of_odd_size(bool is_illegal) {
    start();
    reserve(is_illegal ? MIB : GRANULE);
}

static void map_at_odd_address(bool is_illegal) {
    start();
    OK(cuMemMap(reserve(2 * GRANULE) + (is_illegal ? MIB : GRANULE), GRANULE, 0,
                physical_new(GRANULE), 0));
}

static void map_with_offset(bool is_illegal) {
    start();
    OK(cuMemMap(reserve(GRANULE), GRANULE, is_illegal * GRANULE, physical_new(2 * GRANULE), 0));
}

static void map_beyond_reservation(bool is_illegal) {
    start();
    OK(cuMemMap(reserve((2U - is_illegal) * GRANULE), 2 * GRANULE, 0, physical_new(2 * GRANULE),
                0));
}

static void map_beyond_memory(bool is_illegal) {
    start();
    map(physical_new((2U - is_illegal) * GRANULE), 2 * GRANULE);
}

static void map_over_mapping(bool is_illegal) {
    start();
    CUdeviceptr mapped = map(physical_new(GRANULE), GRANULE);
    if (!is_illegal)
        OK(cuMemUnmap(mapped, GRANULE));
    OK(cuMemMap(mapped, GRANULE, 0, physical_new(GRANULE), 0));
}

static void mapping_without_access(bool is_illegal) {
    start();
    CUdeviceptr mapped = map(physical_new(GRANULE), GRANULE);
    use(1);
    OK(cuCtxEnablePeerAccess(contexts[0], 0));
    if (!is_illegal)
        OK(grant(mapped, GRANULE, 1, READ_WRITE));
    byte_at(mapped);
}

static void partial_unmap(bool is_illegal) {
    start();
    OK(cuMemUnmap(map(physical_new(2 * GRANULE), 2 * GRANULE), (2U - is_illegal) * GRANULE));
}

static void free_of_mapped_reservation(bool is_illegal) {
    start();
    CUdeviceptr mapped = map(physical_new(GRANULE), GRANULE);
    if (!is_illegal)
        OK(cuMemUnmap(mapped, GRANULE));
    OK(cuMemAddressFree(mapped, GRANULE));
}

static void partial_free_of_reservation(bool is_illegal) {
    start();
    OK(cuMemAddressFree(reserve(2 * GRANULE), (2U - is_illegal) * GRANULE));
}

static void export_not_requested(bool is_illegal) {
    start();
    CUmemAllocationProp properties = properties_for(0);
    if (is_illegal)
        properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
    CUmemGenericAllocationHandle handle;
    int fd;
    OK(cuMemCreate(&handle, GRANULE, &properties, 0));
    OK(cuMemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
}

static void unmap_under_pending_work(bool is_illegal) {
    start();
    CUdeviceptr mapped = map(physical_new(GRANULE), GRANULE);
    struct gate gate = fill_later(mapped, is_illegal);
    OK(cuMemUnmap(mapped, GRANULE));
    gate_open(gate);
}

static void remap_under_pending_work(bool is_illegal) {
    start();
    CUdeviceptr mapped = map(physical_new(GRANULE), GRANULE);
    struct gate gate = fill_later(mapped, is_illegal);
    OK(cuMemUnmap(mapped, GRANULE));
    OK(cuMemMap(mapped, GRANULE, 0, physical_new(GRANULE), 0));
    OK(grant(mapped, GRANULE, 0, READ_WRITE));
    gate_open(gate);
}

static void unregister_under_pending_work(bool is_illegal) {
    start();
    struct gate word = gate_new(), gate = fill_later(word.device, is_illegal);
    OK(cuMemHostUnregister((void *)word.host));
    gate_open(gate);
}

static void unregister_under_waiting_stream(bool is_illegal) {
    start();
    struct gate gate = gate_shut(NULL);
    if (!is_illegal) {
        gate_open(gate);
        OK(cuCtxSynchronize());
    }
    OK(cuMemHostUnregister((void *)gate.host));
}

static void unregister_of_unregistered_memory(bool is_illegal) {
    start();
    OK(cuMemHostUnregister(is_illegal ? host_page() : (void *)gate_new().host));
}

static void munmap_while_registered(bool is_illegal) {
    start();
    void *page = (void *)gate_new().host;
    if (is_illegal)
        munmap(page, 4 * KIB);
    OK(cuMemHostUnregister(page));
}

static void registration_of_another_context(bool is_illegal) {
    start();
    char *page = host_page();
    CUdeviceptr word;
    OK(cuMemHostRegister(page, 4, CU_MEMHOSTREGISTER_DEVICEMAP));
    OK(cuMemHostGetDevicePointer(&word, page, 0));
    use(is_illegal);
    OK(cuStreamWriteValue32(NULL, word, 1, 0));
}

static void word_at_host_address(bool is_illegal) {
    start();
    struct gate gate = gate_new();
    OK(cuStreamWriteValue32(NULL, is_illegal ? (uintptr_t)gate.host : gate.device, 1, 0));
}

static void word_misaligned(bool is_illegal) {
    start();
    OK(cuStreamWaitValue32(NULL, gate_new().device + is_illegal, 0, 0));
}

static void word_in_managed_memory(bool is_illegal) {
    start();
    CUdeviceptr managed;
    OK(cuMemAllocManaged(&managed, 4, CU_MEM_ATTACH_GLOBAL));
    OK(cuStreamWriteValue32(NULL, is_illegal ? managed : allocate(4), 1, 0));
}

static void wait_for_capturing_stream(bool is_illegal) {
    start();
    CUstream stream = stream_new(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(is_illegal ? cuStreamSynchronize(stream) : cuEventRecord(event_new(), stream));
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphDestroy(graph));
}

static void unsafe_call_during_capture(bool is_illegal) {
    start();
    CUstream other = stream_new(CU_STREAM_NON_BLOCKING);
    CUstreamCaptureMode mode =
        is_illegal ? CU_STREAM_CAPTURE_MODE_THREAD_LOCAL : CU_STREAM_CAPTURE_MODE_RELAXED;
    CUstream stream = stream_new(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    OK(cuStreamSynchronize(other));
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphDestroy(graph));
}

static void unjoined_branch(bool is_illegal) {
    start();
    CUstream trunk = stream_new(CU_STREAM_NON_BLOCKING);
    CUstream branch = stream_new(CU_STREAM_NON_BLOCKING);
    CUdeviceptr byte = allocate(1);
    CUevent event = event_new();
    CUgraph graph;
    OK(cuStreamBeginCapture(trunk, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuEventRecord(event, trunk));
    OK(cuStreamWaitEvent(branch, event, 0));
    OK(cuMemsetD8Async(byte, 1, 1, branch));
    OK(cuEventRecord(event, branch));
    if (!is_illegal)
        OK(cuStreamWaitEvent(trunk, event, 0));
    OK(cuStreamEndCapture(trunk, &graph));
    OK(cuGraphDestroy(graph));
}

static void legacy_work_during_capture(bool is_illegal) {
    start();
    CUstream stream = stream_new(is_illegal ? 0 : CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuEventRecord(event_new(), NULL));
    OK(cuStreamEndCapture(stream, &graph));
}

static const struct misuse misuses[] = {
    MISUSE(host_access, NULL),
    MISUSE(kernel_read_out_of_bounds, "cuLaunchKernel: read of"),
    MISUSE(kernel_write_out_of_bounds, "cuLaunchKernel: write of"),
    MISUSE(kernel_misaligned, "is misaligned"),
    MISUSE(kernel_on_pageable_memory, "cuLaunchKernel: read of"),
    MISUSE(kernel_without_peer_access, "peer access is not enabled"),
    MISUSE(kernel_writes_read_only_memory, "no right to write"),
    MISUSE(block_too_large, "outside the limits"),
    MISUSE(empty_grid, "outside the limits"),
    MISUSE(function_of_another_context, "function belongs to another"),
    MISUSE(launch_on_stream_of_another_context, "stream belongs to another"),
    MISUSE(unloaded_function, "destroyed or never existed"),
    MISUSE(copy_out_of_bounds, "cuMemcpyAsync: read of 65 bytes"),
    MISUSE(copy_from_freed_memory, "memory was released"),
    MISUSE(copy_overlaps, "overlap"),
    MISUSE(copy_without_peer_access, "peer access is not enabled"),
    MISUSE(peer_copy_names_wrong_context, "no right to read"),
    MISUSE(fill_out_of_bounds, "cuMemsetD8Async: write of 65 bytes"),
    MISUSE(no_current_context, "no context is current"),
    MISUSE(pop_without_push, "no context is current"),
    MISUSE(released_context, "is released"),
    MISUSE(memory_of_reset_context, "went with its context"),
    MISUSE(event_of_another_context, "different contexts"),
    MISUSE(destroyed_stream, "destroyed or never existed"),
    MISUSE(destroyed_event, "destroyed or never existed"),
    MISUSE(released_memory_handle, "destroyed or never existed"),
    MISUSE(free_of_inner_pointer, "not the base"),
    MISUSE(export_of_inner_pointer, "not the base"),
    MISUSE(export_of_small_allocation, "no multiple of 2 MiB"),
    MISUSE(open_in_exporter, "process that exported it"),
    MISUSE(open_without_lazy_flag, "flag is missing"),
    MISUSE(import_used_by_another_gpu, "no right to read"),
    MISUSE(close_in_another_context, "opened in another context"),
    MISUSE(close_under_pending_work, "memory was released"),
    MISUSE(free_while_imported, "has it open"),
    MISUSE(create_of_odd_size, "no multiple of the granularity"),
    MISUSE(reserve_of_odd_size, "no multiple of the granularity"),
    MISUSE(map_at_odd_address, "no multiple of the granularity"),
    MISUSE(map_with_offset, "offset must be 0"),
    MISUSE(map_beyond_reservation, "not reserved"),
    MISUSE(map_beyond_memory, "more than the memory has"),
    MISUSE(map_over_mapping, "already mapped"),
    MISUSE(mapping_without_access, "cuMemSetAccess has not granted"),
    MISUSE(partial_unmap, "not a whole mapping"),
    MISUSE(free_of_mapped_reservation, "still mapped"),
    MISUSE(partial_free_of_reservation, "not exactly one reservation"),
    MISUSE(export_not_requested, "was not requested"),
    MISUSE(unmap_under_pending_work, "memory was released"),
    MISUSE(remap_under_pending_work, "address reused"),
    MISUSE(unregister_under_pending_work, "memory was released"),
    MISUSE(unregister_under_waiting_stream, "released"),
    MISUSE(unregister_of_unregistered_memory, "not the base of registered"),
    MISUSE(munmap_while_registered, "unmapped while registered"),
    MISUSE(registration_of_another_context, "no right to write"),
    MISUSE(word_at_host_address, "is a host address"),
    MISUSE(word_misaligned, "is misaligned"),
    MISUSE(word_in_managed_memory, "managed memory"),
    MISUSE(wait_for_capturing_stream, "is capturing"),
    MISUSE(unsafe_call_during_capture, "in a mode that forbids"),
    MISUSE(unjoined_branch, "has not been joined"),
    MISUSE(legacy_work_during_capture, "is capturing"),
};

int main(void) {
    return scenarios_run(misuses, ARRAY_LENGTH(misuses), behaviours, behaviour_count);
}
