#include "python/native/frames.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_FOLDERS = 32, MOST_HASHED_BYTES = 192, CHUNK_BYTES = 512 };
/* In a string's state. */
enum { KIND_SHIFT = 2, IS_COMPACT = 1 << 5, IS_ASCII = 1 << 6 };
/* The kinds of entry in a code object's table of lines that matter here. */
enum { LINE_PLUS_0 = 10, LINE_PLUS_2 = 12, NO_COLUMNS, LONG_FORM, NO_LINE };

/* In the order of the Layout in _frames.py. `indirect_frame` is -1 if a thread points straight at
 * its frame. */
static struct {
    int thread_frame, indirect_frame, frame_code, frame_previous, frame_instruction;
    int code_instructions, code_filename, code_name, code_lines, code_first_line;
    int bytes_data, string_state, ascii_data, unicode_data;
} layout;
static const void *code_type;

static struct {
    char *path;
    enum owner owner;
} folders[MOST_FOLDERS];

bool frame_pipe_open(struct frame_pipe *pipe) {
    return pipe2(pipe->ends, O_CLOEXEC | O_NONBLOCK) == 0;
}

void frame_pipe_close(struct frame_pipe *pipe) {
    close(pipe->ends[0]);
    close(pipe->ends[1]);
}

/* At most a page. Leaves zeros if it fails. */
static inline bool copy(struct frame_pipe *pipe, void *to, const char *from, size_t bytes) {
    if (!pipe) {
        memcpy(to, from, bytes);
        return true;
    }
    /* Not through libc, where a sanitizer would object to freed memory. */
    long written = syscall(SYS_write, pipe->ends[1], from, bytes);
    if (written > 0 && read(pipe->ends[0], to, (size_t)written) == (ssize_t)bytes)
        return true;
    memset(to, 0, bytes);
    return false;
}

static inline const char *pointer_at(struct frame_pipe *pipe, const char *object, int offset) {
    const char *pointer = NULL;
    if (object)
        copy(pipe, &pointer, object + offset, sizeof pointer);
    return pointer;
}

/* Of a string or of bytes. */
static size_t length_of(struct frame_pipe *pipe, const char *object) {
    return (size_t)pointer_at(pipe, object, offsetof(PyVarObject, ob_size));
}

const char *frames_innermost(struct frame_pipe *pipe, const PyThreadState *thread) {
    const char *frame = pointer_at(pipe, (const char *)thread, layout.thread_frame);
    return layout.indirect_frame < 0 ? frame : pointer_at(pipe, frame, layout.indirect_frame);
}

bool frames_read(struct frame_pipe *pipe, const char *address, struct python_frame *frame) {
    const char *code = pointer_at(pipe, address, layout.frame_code);
    /* From 3.14 on, the lowest bits are a tag. */
    code = (uintptr_t)code > 7 ? code - (uintptr_t)code % 8 : NULL;
    *frame = (struct python_frame){0};
    if (!copy(pipe, &frame->previous, address + layout.frame_previous, sizeof frame->previous))
        return false;
    if (pointer_at(pipe, code, offsetof(PyObject, ob_type)) != code_type)
        return true;
    frame->code = code;
    frame->filename = pointer_at(pipe, code, layout.code_filename);
    frame->offset = (intptr_t)((uintptr_t)pointer_at(pipe, address, layout.frame_instruction) -
                               (uintptr_t)code - (uintptr_t)layout.code_instructions);
    return true;
}

/* Reads a bytes object from its start. */
struct stream {
    struct frame_pipe *pipe;
    const char *data;
    size_t length, at;
    unsigned char chunk[CHUNK_BYTES];
};

static unsigned next_byte(struct stream *stream) {
    if (stream->at >= stream->length)
        return 0;
    if (stream->at % CHUNK_BYTES == 0 &&
        !copy(stream->pipe, stream->chunk, stream->data + stream->at,
              MIN(CHUNK_BYTES, stream->length - stream->at)))
        stream->length = 0;
    return stream->chunk[stream->at++ % CHUNK_BYTES];
}

static int next_signed(struct stream *stream) {
    unsigned value = 0;
    unsigned byte = 0x40;
    for (unsigned shift = 0; (byte & 0x40) && shift < 30; shift += 6) {
        byte = next_byte(stream);
        value |= (byte & 0x3f) << shift;
    }
    return value & 1 ? -(int)(value >> 1) : (int)(value >> 1);
}

/* Only the first byte of an entry has its top bit set. It gives the entry's kind, and how many
 * units of two bytes it covers. */
int frame_line(struct frame_pipe *pipe, const struct python_frame *frame) {
    const char *table = pointer_at(pipe, frame->code, layout.code_lines);
    if (!table)
        return 0;
    struct stream stream = {pipe, table + layout.bytes_data, MIN(length_of(pipe, table), 16 * MIB)};
    int first_line;
    copy(pipe, &first_line, frame->code + layout.code_first_line, sizeof first_line);
    int64_t line = first_line;
    for (intptr_t end = 0; stream.at < stream.length;) {
        unsigned byte = next_byte(&stream);
        unsigned kind = byte >> 3 & 15;
        if (!(byte & 0x80))
            continue;
        if (kind == NO_COLUMNS || kind == LONG_FORM)
            line += next_signed(&stream);
        else if (kind >= LINE_PLUS_0 && kind <= LINE_PLUS_2)
            line += kind - LINE_PLUS_0;
        end += 2 * (intptr_t)((byte & 7) + 1);
        if (frame->offset < end)
            return kind == NO_LINE || line < 0 || line > INT_MAX ? 0 : (int)line;
    }
    return 0;
}

/* Returns the bytes in a character, or 0. */
static size_t find_characters(struct frame_pipe *pipe, const char *string, const char **data) {
    unsigned char state = 0;
    if (string)
        copy(pipe, &state, string + layout.string_state, 1);
    size_t width = state >> KIND_SHIFT & 7;
    if (!(state & IS_COMPACT) || width > sizeof(uint32_t))
        return 0;
    *data = string + (state & IS_ASCII ? layout.ascii_data : layout.unicode_data);
    return width;
}

static char *put_utf8(char *to, uint32_t code) {
    /* Python keeps a file name's invalid bytes as these surrogates. */
    if (code < 0x80 || (code >= 0xdc80 && code <= 0xdcff)) {
        *to = (char)(code ? code : '?');
        return to + 1;
    }
    int more = 1 + (code >= 0x800) + (code >= 0x10000);
    *to++ = (char)(0xff80 >> more | code >> 6 * more);
    while (more--)
        *to++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return to;
}

static void read_string(struct frame_pipe *pipe, const char *string,
                        char text[static FRAME_PATH_BYTES]) {
    const char *data;
    size_t width = find_characters(pipe, string, &data);
    size_t length = width ? MIN(length_of(pipe, string), FRAME_PATH_BYTES) : 0;
    char characters[FRAME_PATH_BYTES * sizeof(uint32_t)];
    char *end = text;
    if (length && copy(pipe, characters, data, length * width)) {
        for (size_t index = 0; index < length && end + 4 < text + FRAME_PATH_BYTES; index++) {
            uint32_t code = 0;
            memcpy(&code, characters + index * width, width);
            end = put_utf8(end, code);
        }
    }
    *end = '\0';
}

void frame_path(struct frame_pipe *pipe, const struct python_frame *frame,
                char path[static FRAME_PATH_BYTES]) {
    read_string(pipe, frame->filename, path);
}

void frame_function(struct frame_pipe *pipe, const struct python_frame *frame,
                    char name[static FRAME_PATH_BYTES]) {
    read_string(pipe, pointer_at(pipe, frame->code, layout.code_name), name);
}

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 32;
}

/* Of a long run of bytes, only the end. */
static uint64_t mix_bytes(uint64_t hash, const char *data, size_t bytes) {
    uint64_t word = 0;
    hash = mix(hash, bytes);
    size_t at = bytes - MIN(bytes, MOST_HASHED_BYTES);
    for (; at + sizeof word <= bytes; at += sizeof word) {
        memcpy(&word, data + at, sizeof word);
        hash = mix(hash, word);
    }
    for (word = 0; at < bytes; at++)
        word = word << 8 | (unsigned char)data[at];
    return mix(hash, word);
}

uint64_t frame_fingerprint(const struct python_frame *frame) {
    uint32_t first_line;
    memcpy(&first_line, frame->code + layout.code_first_line, sizeof first_line);
    uint64_t hash = mix((uintptr_t)frame->code, (uint64_t)frame->offset << 32 | first_line);
    const char *table = pointer_at(NULL, frame->code, layout.code_lines);
    const char *name = "";
    size_t name_bytes = find_characters(NULL, frame->filename, &name);
    return mix(mix_bytes(hash, table + layout.bytes_data, length_of(NULL, table)),
               mix_bytes(0, name, name_bytes * length_of(NULL, frame->filename)));
}

uint64_t frame_file_key(const struct python_frame *frame) {
    return mix((uintptr_t)frame->filename, (uint64_t)length_of(NULL, frame->filename) << 48);
}

enum owner frames_owner_of(const char *path) {
    for (size_t index = 0; index < MOST_FOLDERS && folders[index].path; index++)
        if (strncmp(path, folders[index].path, strlen(folders[index].path)) == 0)
            return folders[index].owner;
    return OWNER_USER;
}

PyObject *frames_set_layout(UNUSED PyObject *module, PyObject *arguments) {
    const char *offsets;
    Py_ssize_t bytes;
    PyObject *type;
    PyObject *list;
    if (!PyArg_ParseTuple(arguments, "y#OO!", &offsets, &bytes, &type, &PyList_Type, &list))
        return NULL;
    if (bytes != sizeof layout)
        return PyErr_Format(PyExc_ValueError, "a layout has %zu bytes", sizeof layout);
    /* Other threads may be reading by now. */
    if (code_type)
        Py_RETURN_NONE;
    memcpy(&layout, offsets, sizeof layout);
    code_type = type;
    for (Py_ssize_t index = 0; index < MIN(PyList_Size(list), MOST_FOLDERS); index++) {
        const char *path;
        int owner;
        if (!PyArg_ParseTuple(PyList_GetItem(list, index), "yi", &path, &owner))
            return NULL;
        folders[index].owner = (enum owner)owner;
        if (!(folders[index].path = strdup(path)))
            return PyErr_NoMemory();
    }
    Py_RETURN_NONE;
}

PyObject *frames_peek(UNUSED PyObject *module, PyObject *address) {
    const char *from = PyLong_AsVoidPtr(address);
    struct frame_pipe pipe;
    if (PyErr_Occurred() || !frame_pipe_open(&pipe))
        return PyErr_Occurred() ? NULL : PyErr_SetFromErrno(PyExc_OSError);
    char bytes[256];
    /* In small steps, since the object may lie at the end of its mapping. */
    for (size_t at = 0; at < sizeof bytes; at += 16)
        copy(&pipe, bytes + at, from + at, 16);
    frame_pipe_close(&pipe);
    return PyBytes_FromStringAndSize(bytes, sizeof bytes);
}

PyObject *frames_thread_state(UNUSED PyObject *module, UNUSED PyObject *nothing) {
    return PyLong_FromVoidPtr(PyThreadState_Get());
}
