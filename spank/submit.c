/* Fixes the mode and the policy at submission. They travel in SLURM_* variables, which --export=NONE lets through. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ask.h"
#include "shim.h"

static const char *given(const char *option, const char *variable) {
    const char *value = getenv(variable);
    return option ?: value && *value ? value : NULL;
}

/* A nested srun inherits --gitm-policy as typed, when the file may have changed or gone. A job that submits another
 * reads the file again if it is still there. */
static bool already_fixed(const char *policy, bool allocator) {
    const char *fixed = getenv("SLURM_GITM_POLICY_ARG");
    return fixed && !strcmp(fixed, policy) && getenv("SLURM_GITM_POLICY") && (!allocator || access(policy, R_OK));
}

/* Refusals exit: Slurm ignores an error that an `optional` plugin returns from here. */
void submit_fix_options(void) {
    const char *mode = given(shim.mode, "GITM_MODE"), *policy = given(shim.policy, "GITM_POLICY");
    bool allocator = spank_context() == S_CTX_ALLOCATOR;
    if (mode && !mode_parse(mode)) {
        say("unknown mode '%s'; use --gitm=off, profile, on, replay or tune", mode);
        exit(2);
    }
    if (mode) setenv("SLURM_GITM_MODE", mode = mode_parse(mode), 1);
    if ((mode && !strcmp(mode, "off")) || !access(shim.kill_switch, F_OK)) return;

    if (policy && !already_fixed(policy, allocator)) {
        char *bytes = policy_read_checked(policy);
        if (!bytes) exit(2);
        setenv("SLURM_GITM_POLICY", bytes, 1);
        setenv("SLURM_GITM_POLICY_ARG", policy, 1);
        setenv("SLURM_GITM_POLICY_SHARED", allocator ? "1" : "0", 1);
        free(bytes);
    }
    if (!mode && !policy && !shim.default_mode && !getenv("SLURM_GITM_MODE")) return;
    setenv("SLURM_GITM_ALONE", allocator || getenv("SLURM_JOB_ID") ? "0" : "1", 1);
    if (!allocator && stderr_is_captured()) setenv(SILENT_VARIABLE, "1", 1);
    else unsetenv(SILENT_VARIABLE);
}
