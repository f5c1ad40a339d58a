#include "daemon/core/death.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>

void death_prepare(struct client *client) {
    resources_find_oom_counter(client->pid, &client->oom_counter);
}

/* The kernel counts such kills for a whole cgroup, so each is put down to one process only. */
static bool claim_oom_kill(const struct client *client) {
    if (resources_oom_kills(&client->oom_counter) <= client->oom_counter.seen)
        return false;
    LIST_FOR_EACH_OF (struct client, other, &client->core->clients)
        other->oom_counter.seen += strcmp(other->oom_counter.path, client->oom_counter.path) == 0;
    return true;
}

struct text death_describe(struct client *client) {
    struct text text = {0};
    int status = client->group_count ? process_wait_status(client->pid, client->death.fd) : 0;
    bool is_known = status >= 0;
    int number = is_known && WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    if ((!is_known || number == SIGKILL) && claim_oom_kill(client))
        text_append(&text, "died, %skilled by the kernel for lack of memory",
                    is_known ? "" : "probably ");
    else if (number && sigabbrev_np(number))
        text_append(&text, "died, killed by SIG%s", sigabbrev_np(number));
    else
        text_append(&text, "died, or exited without leaving the group");
    return text;
}
