/* The memory that the ranks of one unique id share. It is a System V segment that is marked for
 * removal at once: network namespaces do not hide it, and it goes with its last process.
 *
 * Nothing in it is locked, so a rank may die or stop anywhere. Its pages exist once touched. */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "tests/cudasim/nccl/entry.h"

enum { MOST_RANKS = 32, PIPE_SLOTS = 4, PIECE_BYTES = 64 * KIB, LOG_RECORDS = 4096 };

enum kind { KIND_COLLECTIVE, KIND_SEND, KIND_RECEIVE, KIND_COUNT };

enum form { FORM_ALLREDUCE, FORM_REDUCE, FORM_REDUCE_SCATTER, FORM_BROADCAST, FORM_ALLGATHER };

/* Counts are of pieces, since the start. */
struct pipe {
    _Atomic uint64_t written, read;
    char slots[PIPE_SLOTS][PIECE_BYTES];
};

struct record {
    uint64_t stamp; /* rises with each launch of a process; a group is one launch */
    size_t count;
    pid_t thread;
    uint8_t type, op, form, root;
};

/* The latest operations of one kind that a rank launched towards one peer. */
struct log {
    _Atomic uint64_t count;
    struct record records[LOG_RECORDS];
};

struct member {
    _Atomic bool is_claimed, has_joined, has_split, has_finalised, has_left;
    _Atomic uint64_t routes; /* that it has begun to connect: see routes.c */
    pid_t pid;
    int gpu;
    uint64_t host;
    _Atomic uint64_t stamp; /* of the last launch that is logged in full */
};

struct clique {
    uint64_t nonce;
    pid_t creator;
    _Atomic int size;
    _Atomic bool is_formed;
    struct member members[MOST_RANKS];
    /* A collective's input is read by all ranks. Here `read` is what the owner has taken from all.
     */
    struct pipe inputs[MOST_RANKS];
    struct pipe pipes[MOST_RANKS][MOST_RANKS]; /* by sender, then receiver */
    struct log logs[MOST_RANKS][MOST_RANKS][KIND_COUNT];
};

/* Null if all who had it are gone. */
struct clique *clique_attach(const ncclUniqueId *id);
void clique_detach(struct clique *clique);

void clique_join(struct clique *clique, int size, int rank, int gpu);
/* Whether all ranks were there at one time. */
bool clique_forms(struct clique *clique);
/* Whether the process that made the id, or a rank that has joined, is gone. */
bool clique_is_broken(const struct clique *clique);
/* Dead, aborted or destroyed. */
bool member_is_gone(const struct member *member);
