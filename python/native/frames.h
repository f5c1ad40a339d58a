/* Reads a thread's Python frames without the GIL, which a rank that is stuck in C may be holding.
 *
 * No API allows that, so the interpreter's own structures are read, at offsets that
 * gradbus/_frames.py finds by experiment. A thread that is inside the library reads its own frames
 * directly, since they stand still. Another thread's may be freed at any moment, so the kernel
 * copies them through a pipe, and a bad address is an error and not a crash. */
#pragma once

#include "python/native/native.h"

enum { FRAME_PATH_BYTES = 1024, MOST_PYTHON_FRAMES = 4096 };

/* Whose file a frame is in. */
enum owner { OWNER_USER, OWNER_PACKAGE, OWNER_FRAMEWORK };

/* For reading safely; NULL stands for reading directly. */
struct frame_pipe {
    int ends[2];
};

struct python_frame {
    const char *code; /* NULL for one of the interpreter's own */
    const char *previous;
    const char *filename;
    intptr_t offset; /* of the instruction, in bytes */
};

bool frame_pipe_open(struct frame_pipe *pipe);
void frame_pipe_close(struct frame_pipe *pipe);

/* NULL if the thread runs no Python. */
const char *frames_innermost(struct frame_pipe *pipe, const PyThreadState *thread);
bool frames_read(struct frame_pipe *pipe, const char *address, struct python_frame *frame);

/* These give 0, or an empty text, if it cannot be read. */
int frame_line(struct frame_pipe *pipe, const struct python_frame *frame);
void frame_path(struct frame_pipe *pipe, const struct python_frame *frame,
                char path[static FRAME_PATH_BYTES]);
void frame_function(struct frame_pipe *pipe, const struct python_frame *frame,
                    char name[static FRAME_PATH_BYTES]);

/* For direct reading. The first changes with the frame's file or line, even if new code has taken
 * the place of old. The second stands for a file that is never unloaded. */
uint64_t frame_fingerprint(const struct python_frame *frame);
uint64_t frame_file_key(const struct python_frame *frame);

enum owner frames_owner_of(const char *path);
