// cuda-client is a CUDA program that the kit steers: a command on each line of standard input,
// a JSON reply on each line of standard output. It touches no GPU until told to, and ends with its input.
//
//	-r DIR  makes DIR read-only      -s DIR  binds DIR at /dev/shm
//	-u UID  runs as that user        -t      mounts an empty /dev/shm
//
// With "-- PATH NAME ARGUMENTS" after the options, it executes that program in its place.
#include <errno.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "client.h"

const char *last_call = "";

int fail(const char *step, const char *cause) {
	last_call = step;
	fprintf(stderr, "%s: %s\n", step, cause);
	return OWN_ERROR;
}

static int own_mounts(void) { return unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL); }

static int apply(int option, const char *value) {
	const unsigned long read_only = MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC;
	switch (option) {
	case 'r': return own_mounts() || mount(value, value, NULL, MS_BIND, NULL) || mount(NULL, value, NULL, read_only, NULL);
	case 's': return own_mounts() || mount(value, "/dev/shm", NULL, MS_BIND, NULL);
	case 't': return own_mounts() || mount("shm", "/dev/shm", "tmpfs", 0, "mode=1777,size=64m");
	// A program that was started as that user would own its files in /proc.
	case 'u': return setgroups(0, NULL) || setgid(atoi(value)) || setuid(atoi(value)) || prctl(PR_SET_DUMPABLE, 1, 0, 0, 0);
	}
	errno = EINVAL;
	return 1;
}

static int set_up(int argc, char **argv) {
	for (int option; (option = getopt(argc, argv, "r:s:tu:")) != -1;)
		if (apply(option, optarg))
			return fail("set-up", strerror(errno));
	if (optind < argc && execv(argv[optind], argv + optind + 1))
		return fail("execv", strerror(errno));
	return 0;
}

static int run_command(const char *line) {
	static const struct {
		const char *name;
		command *run;
	} commands[] = {
		{"open", open_driver}, {"context", create_context}, {"memory", report_memory}, {"alloc", allocate}, {"fill", fill},
		{"free", release},     {"load", load_kernels},      {"spin", spin},            {"infer", infer},    {"fault", fault},
		{"tally", open_tally}, {"queue", queue},            {"exit", exit_plainly},
	};
	char name[16] = "";
	long n[4] = {0};
	sscanf(line, "%15s %ld %ld %ld %ld", name, &n[0], &n[1], &n[2], &n[3]);
	for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
		if (!strcmp(name, commands[i].name))
			return commands[i].run(n);
	return fail("command", "there is no such command");
}

static void end_reply(int code) {
	const char *name = NULL;
	if (code > 0 && cuGetErrorName)
		cuGetErrorName(code, &name);
	printf("\"call\":\"%s\",\"code\":%d,\"error\":\"%s\"}\n", last_call, code, name ?: "");
	fflush(stdout);
}

int main(int argc, char **argv) {
	int code = set_up(argc, argv);
	signal(SIGPIPE, SIG_IGN); // It would end the client with work queued.
	putchar('{');
	end_reply(code);
	for (char line[256]; !code && fgets(line, sizeof line, stdin);) {
		if (strcmp(line, "exit\n"))
			putchar('{');
		end_reply(run_command(line));
	}
	leave();
	return !!code;
}
