#include "daemon/transport/stripe.h"

#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/cleanup.h"
#include "base/thread.h"

enum { EVENTS_PER_WAIT = 16 };

struct member {
    struct stream stream;
    struct stripe *stripe;
    struct list link;
    uint32_t events; /* that are being watched */

    struct stream_transfer attachment; /* stands for stripe_attach among the orders */
    int given_fd;
    struct error_copy given_reason;
};

struct stripe {
    int poller;
    struct list members, ended;

    /* The rest is only for one with a thread. Both eventfds fire on each write, and are never read.
     */
    bool has_thread, is_running;
    pthread_t thread;
    int wake, news;
    atomic_bool is_stopping, has_news;
    pthread_mutex_t lock; /* for the two lists */
    struct list orders, returned;
};

static struct member *member_of(struct stream *stream) {
    return CONTAINER_OF(stream, struct member, stream);
}

static void update_watch(struct member *member) {
    struct stream *stream = &member->stream;
    uint32_t events = stream->failure ? 0 : EPOLLIN | (stream->writer.is_blocked ? EPOLLOUT : 0);
    if (stream->fd < 0 || events == member->events)
        return;
    int poller = member->stripe->poller;
    if (events && epoll_ctl(poller, member->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, stream->fd,
                            &(struct epoll_event){events, {.ptr = member}}) < 0)
        stream_fail(stream, ERROR_SYSTEM(errno, "the daemon cannot watch a data connection"));
    member->events = events;
    if (stream->failure) {
        epoll_ctl(poller, EPOLL_CTL_DEL, stream->fd, NULL);
        member->events = 0;
    }
}

bool stripe_serve(void *pointer, uint32_t events) {
    struct member *member = pointer;
    /* Reading comes first, since the other side may have sent its last message and gone. */
    if (events & ~(uint32_t)EPOLLOUT)
        stream_read(&member->stream);
    if (events & EPOLLOUT)
        stream_write(&member->stream);
    update_watch(member);
    return !member->stream.failure;
}

static void run_order(struct stream_transfer *order) {
    struct member *member = member_of(order->stream);
    if (order != &member->attachment) {
        stream_post(&member->stream, order);
    } else if (member->given_fd >= 0) {
        member->stream.fd = fd_take(&member->given_fd);
        stream_write(&member->stream);
    } else {
        error_restore(&member->given_reason);
        stream_fail(&member->stream, member->given_fd);
    }
    update_watch(member);
}

static void move_locked(struct stripe *stripe, struct list *to, struct list *from) {
    pthread_mutex_lock(&stripe->lock);
    list_move_all(to, from);
    pthread_mutex_unlock(&stripe->lock);
}

static void return_ended(struct stripe *stripe) {
    if (list_is_empty(&stripe->ended))
        return;
    move_locked(stripe, &stripe->returned, &stripe->ended);
    stripe->has_news = true;
    eventfd_write(stripe->news, 1);
}

static void *run(void *argument) {
    struct stripe *stripe = argument;
    while (!stripe->is_stopping) {
        struct epoll_event events[EVENTS_PER_WAIT];
        int count = epoll_wait(stripe->poller, events, EVENTS_PER_WAIT, -1);
        struct list orders;
        list_init(&orders);
        move_locked(stripe, &orders, &stripe->orders);
        for (struct list *link; (link = list_pop(&orders));)
            run_order(CONTAINER_OF(link, struct stream_transfer, link));
        return_ended(stripe);
        for (int index = 0; index < count; index++)
            if (events[index].data.ptr)
                stripe_serve(events[index].data.ptr, events[index].events);
        return_ended(stripe);
    }
    return NULL;
}

static int add_doorbell(int poller, int *fd) {
    *fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return *fd < 0 ? -1
                   : epoll_ctl(poller, EPOLL_CTL_ADD, *fd,
                               &(struct epoll_event){.events = EPOLLIN | EPOLLET});
}

static int start_thread(struct stripe *stripe, int owners_poller) {
    stripe->poller = epoll_create1(EPOLL_CLOEXEC);
    if (stripe->poller < 0 || add_doorbell(stripe->poller, &stripe->wake) < 0 ||
        add_doorbell(owners_poller, &stripe->news) < 0)
        return ERROR_SYSTEM(errno, "the daemon cannot create a descriptor");
    int status = thread_start(&stripe->thread, "gradbus-stripe", run, stripe);
    stripe->is_running = status == 0;
    return status;
}

int stripe_new(int poller, bool has_thread, struct stripe **created) {
    struct stripe *stripe = malloc(sizeof *stripe);
    if (!stripe)
        return ERROR_NO_MEMORY();
    *stripe = (struct stripe){poller, .has_thread = has_thread, .wake = -1, .news = -1,
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&stripe->members);
    list_init(&stripe->ended);
    list_init(&stripe->orders);
    list_init(&stripe->returned);
    int status = has_thread ? start_thread(stripe, poller) : 0;
    if (status < 0)
        stripe_free(stripe);
    else
        *created = stripe;
    return status;
}

void stripe_free(struct stripe *stripe) {
    if (!stripe)
        return;
    if (stripe->is_running) {
        stripe->is_stopping = true;
        eventfd_write(stripe->wake, 1);
        pthread_join(stripe->thread, NULL);
    }
    LIST_FOR_EACH_OF (struct member, member, &stripe->members) {
        stream_deinit(&member->stream);
        fd_close(&member->given_fd);
        free(member);
    }
    if (stripe->has_thread)
        fd_close(&stripe->poller);
    fd_close(&stripe->wake);
    fd_close(&stripe->news);
    free(stripe);
}

struct stream *stripe_add_stream(struct stripe *stripe) {
    struct member *member = calloc(1, sizeof *member);
    if (!member)
        return NULL;
    stream_init(&member->stream, &stripe->ended);
    member->stripe = stripe;
    member->attachment.stream = &member->stream;
    member->given_fd = -1;
    list_append(&stripe->members, &member->link);
    return &member->stream;
}

void stripe_post(struct stream_transfer *transfer) {
    struct stripe *stripe = member_of(transfer->stream)->stripe;
    if (!stripe->has_thread) {
        run_order(transfer);
        return;
    }
    pthread_mutex_lock(&stripe->lock);
    bool is_first = list_is_empty(&stripe->orders);
    list_append(&stripe->orders, &transfer->link);
    pthread_mutex_unlock(&stripe->lock);
    if (is_first)
        eventfd_write(stripe->wake, 1);
}

void stripe_attach(struct stream *stream, int fd) {
    struct member *member = member_of(stream);
    member->given_fd = fd;
    member->given_reason = error_save();
    stripe_post(&member->attachment);
}

void stripe_collect(struct stripe *stripe, struct list *ended) {
    if (!stripe->has_thread)
        list_move_all(ended, &stripe->ended);
    else if (stripe->has_news && atomic_exchange(&stripe->has_news, false))
        move_locked(stripe, ended, &stripe->returned);
}
