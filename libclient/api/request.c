/* The calls that test a request, wait for it and watch it. */
#include "libclient/core/request.h"

static int check_usable(const gradbus_request *request) {
    return request ? client_check_usable(request->client)
                   : ERROR(GRADBUS_EINVAL, "the request is null");
}

static int advance(gradbus_request *request, bool waits, bool *done) {
    int status = check_usable(request);
    return status < 0 ? status : request->advance(request, waits, done);
}

int gradbus_test(gradbus_request *request, int *done) {
    if (!done)
        return ERROR(GRADBUS_EINVAL, "there is nowhere to store the answer");
    /* A request that cannot be used counts as done, so that a polling loop ends. */
    bool is_done = true;
    int status = advance(request, false, &is_done);
    *done = is_done;
    return status;
}

int gradbus_wait(gradbus_request *request) {
    bool is_done;
    return advance(request, true, &is_done);
}

int gradbus_watch(gradbus_request *request, int *fd) {
    int status = fd ? check_usable(request)
                    : ERROR(GRADBUS_EINVAL, "there is nowhere to store the descriptor");
    if (status == 0)
        status = completions_open(&request->client->completions);
    if (status == 0)
        status = request->watch(request);
    if (status == 0)
        *fd = request->client->completions.poller;
    return status;
}
