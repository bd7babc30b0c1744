"""Programs that a preloaded library could change, and which workloads are given one."""

import subprocess

from gitmd.job import install

FILTERED = """#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_mknodat, 0, 1),
                              BPF_STMT(BPF_RET, SECCOMP_RET_KILL), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
int main(void) {
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}) ? 1 : 7;
}
"""
OWN_EXIT = "#include <unistd.h>\n#include <sys/syscall.h>\nvoid _exit(int s) { for (;;) syscall(SYS_exit_group, 66); }"


def build(user, source, *options, name="program"):
    subprocess.run(["cc", *options, "-xc", "-", "-o", user.folder / name], input=source, text=True, check=True)
    return f"./{name}"


def preloaded(user, program, status, theirs=""):
    env = {"LD_PRELOAD": f"{install.PRELOAD} {theirs}", "GITM_SPOOL": str(user.folder), "GITM_SET_A": "1", "A": "1"}
    user.run(program, env=env, status=status)
    assert (user.folder / "took.A").exists()


def test_a_program_under_its_own_seccomp_filter_ends_as_it_would(user):
    preloaded(user, build(user, FILTERED), 7)


def test_another_librarys_exit_is_still_called(user):
    program = build(user, "#include <unistd.h>\nint main(void) { _exit(0); }")
    preloaded(user, program, 66, build(user, OWN_EXIT, "-shared", "-fPIC", name="theirs.so"))


def test_a_large_program_with_its_own_sanitizer_options_is_given_no_library(user):
    source = 'const char *__asan_default_options(void) { return "detect_leaks=0"; }\nchar large[2 << 20] = {7};\n'
    user.run("gitm", "run", build(user, source + "int main(void) { return *large; }", "-fsanitize=address"), status=7)


def test_a_script_that_needs_no_library_is_given_none(user):
    user.write("job.sh", 'echo "${LD_PRELOAD:-none}"')
    assert user.run("gitm", "run", "--mode", "profile", "sh", "job.sh").stdout == "none\n"
