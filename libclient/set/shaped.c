/* Collectives on named tensors that change their first dimension. */
#include <inttypes.h>

#include "base/hash.h"
#include "libclient/api/options.h"
#include "libclient/set/step.h"

static int shape_result(const struct declaration *input, const char *name, enum kind kind,
                        uint32_t ranks, struct declaration *result) {
    if (!input->dimensions)
        return ERROR(GRADBUS_EINVAL, "\"%s\" is a scalar, and has no first dimension", input->name);
    if (kind == KIND_REDUCE_SCATTER && input->shape[0] % ranks)
        return ERROR(GRADBUS_EINVAL,
                     "the first dimension of \"%s\" is %" PRIu64 ", which %u ranks do not divide",
                     input->name, input->shape[0], ranks);
    size_t shape[GRADBUS_MAX_DIMENSIONS];
    for (size_t axis = 0; axis < input->dimensions; axis++)
        shape[axis] = input->shape[axis];
    shape[0] = kind == KIND_ALLGATHER ? input->shape[0] * ranks : input->shape[0] / ranks;
    return declaration_init(result, name, input->dtype, shape, input->dimensions,
                            GRADBUS_ROLE_LOCAL);
}

static int create(gradbus_set *set, const struct declaration *declaration, void **address) {
    gradbus_client *client = set->group->client;
    struct tensor *tensor;
    int status =
        gradbus_alloc(client, MAX(declaration_bytes(declaration), 1), set->options.device, address);
    if (status == 0)
        status = catalogue_add(&set->catalogue, declaration, &tensor);
    if (status != 0) {
        ERROR_KEEP();
        gradbus_free(client, *address);
        return status;
    }
    tensor->parts[VALUE] = *address;
    tensor->owner = set->group->rank;
    return 0;
}

static int find_output(gradbus_set *set, const char *name, const struct declaration *input,
                       struct arguments *arguments) {
    struct tensor *tensor;
    enum part part;
    bool exists = catalogue_find_part(&set->catalogue, name, &tensor, &part) == 0;
    struct declaration result;
    int status = shape_result(input, exists ? tensor->declared.name : name, arguments->kind,
                              set->group->size, &result);
    if (status < 0)
        return status;
    const struct declaration *cell = arguments->kind == KIND_ALLGATHER ? input : &result;
    arguments->count = dtype_count(cell->dtype, declaration_bytes(cell));
    arguments->tag = hash_text(hash_bytes(HASH_SEED, input, sizeof *input), result.name) & ~TAG_GPU;
    if (!exists)
        return create(set, &result, &arguments->recv);
    arguments->recv = tensor->parts[part];
    if (part == GRADIENT && step_has_marked(set, tensor))
        return ERROR(GRADBUS_EINVAL, "\"%s\" has been marked, and cannot change in this step",
                     name);
    if (declaration_has_form_of(&tensor->declared, &result))
        return 0;
    return ERROR(GRADBUS_EINVAL, "the result is %s, but \"%s\" is %s",
                 declaration_form(&result).chars, name, declaration_form(&tensor->declared).chars);
}

/* Once a marked gradient has been launched, the check for overlapping bytes orders the collective
 * after it. */
static int prepare(gradbus_set *set, const char *input, const char *output, uint64_t timeout_ns,
                   struct arguments *arguments) {
    struct tensor *tensor;
    enum part part;
    int status = set_check_working(set);
    if (status == 0)
        status = catalogue_find_part(&set->catalogue, input, &tensor, &part);
    if (status == 0 && part == GRADIENT && step_has_marked(set, tensor))
        status = step_await_launch(set, tensor, timeout_ns);
    if (status != 0)
        return status;
    arguments->send = tensor->parts[part];
    arguments->dtype = tensor->declared.dtype;
    status = find_output(set, output, &tensor->declared, arguments);
    arguments->tag ^= part;
    return status;
}

static int call_shaped(gradbus_set *set, const char *input, const char *output,
                       struct arguments arguments, const gradbus_call *given) {
    gradbus_call call;
    int status = set_read_call(set, NULL, &call);
    if (status == 0)
        status = options_read_call(given, &call);
    if (status < 0)
        return status;
    pthread_mutex_lock(&set->lock);
    status = prepare(set, input, output, group_timeout_ns(set->group, &call), &arguments);
    pthread_mutex_unlock(&set->lock);
    return status < 0 ? collective_refuse(set->group, arguments.kind, REFUSAL_TENSOR, &call, status)
                      : collective_call(set->group, &arguments, &call);
}

int gradbus_set_allgather(gradbus_set *set, const char *input, const char *output,
                          const gradbus_call *call) {
    SITE_SCOPE();
    return call_shaped(set, input, output, (struct arguments){KIND_ALLGATHER}, call);
}

int gradbus_set_reduce_scatter(gradbus_set *set, const char *input, const char *output,
                               gradbus_op op, const gradbus_call *call) {
    SITE_SCOPE();
    return call_shaped(set, input, output, (struct arguments){KIND_REDUCE_SCATTER, .op = op}, call);
}
