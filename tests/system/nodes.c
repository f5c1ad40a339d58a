#include "tests/system/nodes.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "daemon/config/cluster_key.h"

/* Below the ports that the kernel hands out by itself, so that nothing takes it in the meantime. */
enum { FIRST_PORT = 10000, PORT_COUNT = 20000 };

static char folder[64], key_path[80], coordinator[40];
static const char *extra_flag, *listen_ip;
static int node_count;
static int placed[MOST_RANKS];
static uint32_t ordered[MOST_RANKS];

static int find_port(void) {
    static uint64_t rng;
    for (rng += (uint64_t)getpid();;) {
        int port = FIRST_PORT + (int)random_below(&rng, PORT_COUNT);
        struct sockaddr_in address = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}};
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        bool is_free = bind(fd, (struct sockaddr *)&address, sizeof address) == 0;
        close(fd);
        if (is_free)
            return port;
    }
}

static void start_node(int node) {
    char name[16], any_port[40];
    snprintf(any_port, sizeof any_port, "%s:0", listen_ip);
    snprintf(name, sizeof name, "n%d", node);
    daemon_select(node);
    /* The heartbeat limit is long, so that only tests of silence depend on the machine's load. */
    daemon_start_with((const char *[]){"--node", name, "--listen", node ? any_port : coordinator,
                                       "--coordinator", coordinator, "--key-file", key_path,
                                       "--heartbeat-limit=60", extra_flag, NULL});
}

static void stop_all(void) {
    while (node_count) {
        daemon_select(--node_count);
        daemon_stop();
    }
}

void nodes_listen_at(const char *ip) {
    listen_ip = ip;
}

void nodes_start(int count, const char *flag) {
    stop_all();
    extra_flag = flag;
    snprintf(coordinator, sizeof coordinator, "%s:%d", listen_ip, find_port());
    for (; node_count < count; node_count++)
        start_node(node_count);
    for (int node = count; node--;) {
        daemon_select(node);
        daemon_await_log("admitted to the cluster");
    }
}

void nodes_start_again(int node) {
    daemon_select(node);
    daemon_stop();
    start_node(node);
}

void nodes_signal(int node, int number) {
    daemon_select(node);
    daemon_signal(number);
}

int nodes_set_up(UNUSED void **state) {
    harness_prepare();
    listen_ip = "127.0.0.1";
    snprintf(folder, sizeof folder, "/tmp/gradbus-nodes-XXXXXX");
    REQUIRE(mkdtemp(folder));
    snprintf(key_path, sizeof key_path, "%s/key", folder);
    char key[KEY_TEXT_BYTES];
    int fd = open(key_path, O_WRONLY | O_CREAT, 0600);
    REQUIRE(key_generate(key) == 0 && dprintf(fd, "%s\n", key) > 0 && close(fd) == 0);
    return 0;
}

int nodes_tear_down(UNUSED void **state) {
    stop_all();
    unlink(key_path);
    rmdir(folder);
    return 0;
}

int nodes_place(const char *placement) {
    uint32_t numbers[MOST_NODES] = {0};
    uint32_t count = 0;
    int size = (int)strlen(placement);
    for (int rank = 0; rank < size; rank++) {
        int node = placed[rank] = placement[rank] - '0';
        numbers[node] = numbers[node] ? numbers[node] : ++count;
        ordered[rank] = numbers[node] - 1;
    }
    team_place(placed);
    return size;
}

const uint32_t *nodes_in_order(void) {
    return ordered;
}
