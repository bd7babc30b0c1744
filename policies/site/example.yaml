# A site's policy. Install it as /etc/gitm/site.yaml, check it with `gitmd --check`, and send gitmd a SIGHUP.
# Every rule that matches a job applies: all of their limits, and the last of each default.
version: 1
rules:
  - defaults: {mode: replay, min_gain: 3%}      # the mode needs `default=site` in plugstack.conf
    limits:
      budget: 20m
      variables: {deny: [LD_*, NCCL_*]}
      values:
        - {env: OMP_NUM_THREADS, range: [1, 16]}
      retention_days: 400

  - partition: debug                            # jobs are too short to repay trials
    defaults: {mode: profile}
    limits: {trials: false}

  - account: [clinical, finance]
    limits: {numerics: exact, retention_days: 30}

  - partition: shared
    unless: {user: root}
    limits:
      modes: [profile, replay, on]
      budget: 5%
      levers: {deny: [device-pool, agent]}
