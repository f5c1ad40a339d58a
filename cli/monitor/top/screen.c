#include "cli/monitor/top/screen.h"

#include <curses.h>
#include <poll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/environment.h"
#include "base/error.h"

enum { ESCAPE = 27, ESCAPE_DELAY_MS = 25 };

static const struct {
    attr_t attributes;
    short colour;
} looks[STYLE_COUNT] = {
    [STYLE_PLAIN] = {A_NORMAL, -1},
    [STYLE_STRONG] = {A_BOLD, -1},
    [STYLE_FAINT] = {A_DIM, -1},
    [STYLE_HEADING] = {A_REVERSE, -1},
    [STYLE_GOOD] = {A_NORMAL, COLOR_GREEN},
    [STYLE_WARNING] = {A_NORMAL, COLOR_YELLOW},
    [STYLE_BAD] = {A_BOLD, COLOR_RED},
    [STYLE_TREND] = {A_NORMAL, COLOR_CYAN},
};

static const char *const help[][2] = {
    {"s, r", "sort by the next column, or in reverse; stalled jobs stay on top"},
    {"c", "hide or show the ranks"},
    {"t", "show or hide the stacks of the ranks that others wait for"},
    {"arrows", "scroll, as do Page Up, Page Down, Home and End"},
    {"h, ?", "this page"},
    {"q", "quit"},
    {"", ""},
    {"OPS/S", "operations or rounds a second"},
    {"B/S", "their bytes a second, as one rank passes them"},
    {"P50 P99", "from the first rank's call to the end, over the last 63 operations"},
    {"HOST GPU", "memory that the daemon holds for the job"},
    {"WAIT", "the share of their time that ranks wait for a later one"},
    {"BLAME", "the share of that waiting which this rank causes"},
    {"TREND", "OPS/S, or a rank's BLAME, over time"},
};

static SCREEN *terminal;
static bool has_colours;

int screen_open(void) {
    terminal = newterm(NULL, stdout, stdin);
    if (!terminal)
        return ERROR(GRADBUS_EINVAL, "cannot use a terminal of type \"%s\"; set TERM, or use -b",
                     getenv("TERM") ? getenv("TERM") : "");
    cbreak();
    noecho();
    keypad(stdscr, true);
    set_escdelay(ESCAPE_DELAY_MS);
    curs_set(0);
    has_colours = !environment_text("NO_COLOR") && has_colors() && start_color() == OK &&
                  use_default_colors() == OK;
    for (short style = 1; has_colours && style < STYLE_COUNT; style++)
        init_pair(style, looks[style].colour, -1);
    return 0;
}

void screen_close(void) {
    endwin();
    delscreen(terminal);
}

static void paint(int row, const struct line *line) {
    move(row, 0);
    for (int index = 0; index < line->length; index++) {
        enum style style = line->styles[index];
        attr_set(looks[style].attributes, (short)(has_colours ? style : 0), NULL);
        addnwstr(&line->text[index], 1);
    }
}

static void draw_help(struct canvas *canvas) {
    canvas_start_line(canvas);
    canvas_print(canvas, STYLE_HEADING, "Help: any other key goes back");
    canvas_fit(canvas, STYLE_HEADING, canvas->width);
    canvas->fixed_count = 1;
    for (size_t index = 0; index < ARRAY_LENGTH(help); index++) {
        canvas_start_line(canvas);
        canvas_print(canvas, STYLE_STRONG, " %-10s", help[index][0]);
        canvas_print(canvas, STYLE_PLAIN, "%s", help[index][1]);
    }
}

static void draw(struct screen *screen, json_t *report) {
    struct canvas canvas = canvas_new(COLS);
    if (screen->shows_help)
        draw_help(&canvas);
    else
        table_draw(report, &screen->layout, &canvas);
    int rows = MAX(LINES - 1, 1);
    int below = MAX(canvas.count - rows, 0);
    screen->scroll = MAX(MIN(screen->scroll, below), 0);
    erase();
    for (int row = 0; row < MIN(rows, canvas.count); row++)
        paint(row, &canvas.lines[row < canvas.fixed_count ? row : row + screen->scroll]);
    canvas_start_line(&canvas);
    canvas_print(&canvas, STYLE_FAINT, "h help  s sort  r reverse  c ranks  t stacks  q quit");
    if (below > screen->scroll)
        canvas_print(&canvas, STYLE_STRONG, "  %d more below", below - screen->scroll);
    paint(rows, &canvas.lines[canvas.count - 1]);
    refresh();
    canvas_free(&canvas);
}

static int scroll_for(int key) {
    static const int far = INT_MAX / 2;
    const struct {
        int key, lines;
    } moves[] = {
        {KEY_DOWN, 1},           {'j', 1},       {KEY_UP, -1},    {'k', -1}, {KEY_NPAGE, LINES / 2},
        {KEY_PPAGE, -LINES / 2}, {KEY_END, far}, {KEY_HOME, -far}};
    for (size_t index = 0; index < ARRAY_LENGTH(moves); index++)
        if (moves[index].key == key)
            return moves[index].lines;
    return 0;
}

static void take_key(struct screen *screen, int key) {
    struct layout *layout = &screen->layout;
    screen->scroll += scroll_for(key);
    if (scroll_for(key) || key == KEY_RESIZE || key == ERR)
        return;
    if (screen->shows_help)
        screen->shows_help = false;
    else if (key == 'h' || key == '?' || key == KEY_F(1))
        screen->shows_help = true;
    else if (key == 's')
        layout->order = (layout->order + 1) % ORDER_COUNT;
    else if (key == 'r')
        layout->is_reversed = !layout->is_reversed;
    else if (key == 'c')
        layout->hides_ranks = !layout->hides_ranks;
    else if (key == 't')
        layout->shows_stacks = !layout->shows_stacks;
}

static bool has_hung_up(void) {
    struct pollfd input = {STDIN_FILENO, 0};
    return poll(&input, 1, 0) == 1;
}

bool screen_show(struct screen *screen, json_t *report, uint64_t deadline_ns) {
    do {
        draw(screen, report);
        timeout(clock_ms_until(deadline_ns));
        int key = getch();
        if (key == 'q' || (key == ESCAPE && !screen->shows_help) || has_hung_up())
            return false;
        take_key(screen, key);
    } while (clock_now_ns() < deadline_ns);
    return true;
}
