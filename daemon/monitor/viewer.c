#include "daemon/monitor/viewer.h"

#include "base/cleanup.h"
#include "daemon/monitor/survey.h"
#include "daemon/server.h"

/* Each holds a survey, which no quota counts: a user who has reached one must be able to look. */
enum { VIEWERS_PER_USER = 16 };

#define READING_NS (10 * NS_PER_S)

struct viewer {
    struct server *server;
    struct list link;
    struct payer payer;
    struct loop_watch socket;
    struct loop_timer deadline;
    char *survey;
    size_t bytes, sent_bytes;
};

static void viewer_free(struct viewer *viewer) {
    viewer->payer.user->viewers--;
    payer_deinit(&viewer->payer);
    loop_timer_stop(&viewer->deadline);
    loop_close(viewer->server->loop, &viewer->socket);
    list_remove(&viewer->link);
    free(viewer->survey);
    free(viewer);
}

static void on_deadline(struct loop_timer *timer) {
    viewer_free(CONTAINER_OF(timer, struct viewer, deadline));
}

/* A monitor has no more to say, so input can only be garbage or its end. */
static void on_ready(struct loop_watch *watch) {
    struct viewer *viewer = CONTAINER_OF(watch, struct viewer, socket);
    int result = wire_receive(watch->fd, &(char){0}, 1, NULL) == -EAGAIN ? 0 : -EPROTO;
    while (result == 0 && viewer->sent_bytes < viewer->bytes) {
        size_t bytes = MIN(viewer->bytes - viewer->sent_bytes, WIRE_SURVEY_BYTES);
        result = wire_send(watch->fd, viewer->survey + viewer->sent_bytes, bytes, NULL);
        viewer->sent_bytes += result == 0 ? bytes : 0;
    }
    if (result != -EAGAIN)
        viewer_free(viewer);
}

int viewer_start(struct client *client, uint32_t wants) {
    struct server *server = client->server;
    if (client->payer.user->viewers == VIEWERS_PER_USER)
        return ERROR(GRADBUS_ELIMIT, "user %u has %d monitors that have yet to read their answers",
                     client->uid, VIEWERS_PER_USER);
    struct viewer *viewer = malloc(sizeof *viewer);
    char *survey = viewer ? survey_for(server, client->uid, wants) : NULL;
    if (!survey) {
        free(viewer);
        return ERROR_NO_MEMORY();
    }
    client_welcome(client, 0);
    loop_unwatch(server->loop, &client->socket);
    *viewer = (struct viewer){
        server,
        .socket = {.fd = fd_take(&client->socket.fd), .ready = on_ready, .wants_output = true},
        .survey = survey, .bytes = strlen(survey)};
    /* The client keeps the user alive, so this cannot fail. */
    payer_init(&viewer->payer, &server->users, client->uid);
    viewer->payer.user->viewers++;
    list_append(&server->viewers, &viewer->link);
    loop_timer_init(&viewer->deadline, on_deadline);
    loop_timer_start(server->loop, &viewer->deadline,
                     loop_watch(server->loop, &viewer->socket) < 0 ? 0 : READING_NS);
    return 0;
}

void viewers_stop(struct server *server) {
    LIST_FOR_EACH_OF (struct viewer, viewer, &server->viewers)
        viewer_free(viewer);
}
