/* Output is not checked: a terminal that has gone shows as the end of input. */
#include "client/tools/kvctl/top/screen.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define COLUMNS_MAX 1024

static void take_over(const struct rkv_screen *screen)
{
    struct termios modes = screen->modes;
    modes.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    (void)tcsetattr(STDIN_FILENO, TCSANOW, &modes);
    (void)fputs("\033[?1049h\033[?25l", stdout); /* the second screen, and no cursor */
}

static void give_back(const struct rkv_screen *screen)
{
    (void)fputs("\033[?25h\033[?1049l", stdout);
    (void)fflush(stdout);
    (void)tcsetattr(STDIN_FILENO, TCSANOW, &screen->modes);
}

enum rkv_status rkv_screen_open(struct rkv_screen *screen, struct rkv_error *error)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
    if (!isatty(STDOUT_FILENO) || tcgetattr(STDIN_FILENO, &screen->modes) != 0)
        return rkv_fail(error, RKV_INVALID, "top needs a terminal; in a script, use `kvctl stats`");
    sigset_t taken;
    RKV_ASSERT(sigemptyset(&taken) == 0);
    for (size_t i = 0; i < RKV_COUNT(numbers); i++)
        RKV_ASSERT(sigaddset(&taken, numbers[i]) == 0);
    screen->signals = signalfd(-1, &taken, SFD_CLOEXEC);
    if (screen->signals < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "watch for signals");
    RKV_ASSERT(sigprocmask(SIG_BLOCK, &taken, &screen->mask) == 0);
    take_over(screen);
    return RKV_OK;
}

void rkv_screen_close(struct rkv_screen *screen)
{
    give_back(screen);
    close(screen->signals);
    RKV_ASSERT(sigprocmask(SIG_SETMASK, &screen->mask, NULL) == 0);
}

static enum rkv_screen_event take_signal(const struct rkv_screen *screen)
{
    struct signalfd_siginfo signal;
    if (read(screen->signals, &signal, sizeof signal) != sizeof signal)
        return RKV_SCREEN_QUIT;
    if (signal.ssi_signo != SIGTSTP)
        return signal.ssi_signo == SIGWINCH ? RKV_SCREEN_REDRAW : RKV_SCREEN_QUIT;
    give_back(screen);
    (void)raise(SIGSTOP);
    take_over(screen);
    return RKV_SCREEN_REDRAW;
}

enum rkv_screen_event rkv_screen_wait(struct rkv_screen *screen, uint64_t deadline_ns)
{
    struct pollfd watched[] = {{screen->signals, POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    struct timespec left = rkv_timespec(deadline_ns - rkv_min(rkv_now_ns(), deadline_ns));
    if (ppoll(watched, RKV_COUNT(watched), &left, NULL) <= 0)
        return RKV_SCREEN_TIME;
    if (watched[0].revents)
        return take_signal(screen);
    char key;
    return read(STDIN_FILENO, &key, 1) != 1 || key == 'q' ? RKV_SCREEN_QUIT : RKV_SCREEN_REDRAW;
}

void rkv_screen_begin(struct rkv_screen *screen)
{
    struct winsize size = {0};
    (void)ioctl(STDOUT_FILENO, TIOCGWINSZ, &size); /* a terminal may not know its size */
    screen->rows = size.ws_row ? size.ws_row : 24;
    screen->columns = (unsigned)rkv_min(size.ws_col ? size.ws_col : 80, COLUMNS_MAX);
    screen->row = 1;
}

/* Some of the text is the server's, which must not drive the terminal. */
static void put(const struct rkv_screen *screen, unsigned row, bool strong, const char *text)
{
    (void)printf("\033[%u;1H\033[K%s", row, strong ? "\033[7m" : "");
    for (unsigned i = 0; text[i] && i < screen->columns; i++)
        (void)putchar(text[i] < ' ' || text[i] > '~' ? '?' : text[i]);
    (void)fputs("\033[m", stdout);
}

void rkv_screen_line(struct rkv_screen *screen, bool strong, const char *format, ...)
{
    char text[COLUMNS_MAX + 1];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (length >= 0 && screen->row < screen->rows)
        put(screen, screen->row, strong, text);
    screen->row++;
}

void rkv_screen_end(struct rkv_screen *screen, const char *footer)
{
    char text[COLUMNS_MAX + 1];
    if (screen->row > screen->rows)
        rkv_format(text, sizeof text, "%s; %u more lines", footer, screen->row - screen->rows);
    else
        rkv_format(text, sizeof text, "%s", footer);
    (void)printf("\033[%u;1H\033[J", (unsigned)rkv_min(screen->row, screen->rows));
    put(screen, screen->rows, false, text);
    (void)fflush(stdout);
}
