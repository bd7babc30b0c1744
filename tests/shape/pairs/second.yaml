# Model-labelled, in the format of first.yaml. Written after the masking, and scored before any change for it.
same:
  timm's experiment folder:
    run: torchrun --nproc-per-node=4 train.py /data/imagenet --model resnet50 -b 128 --amp --experiment [[r50-a|r50-b]] --output out
  fairseq:
    run: fairseq-train data-bin/wmt --arch transformer_big --save-dir ck/%j --tensorboard-logdir tb/[[a|b]] --distributed-port [[12001|12177]] --seed [[1|2]]
  nemo's experiment manager:
    run: python train.py --config-name gpt trainer.num_nodes=2 exp_manager.exp_dir=/results/[[a|b]] trainer.max_time=[[00:03:50:00|00:23:50:00]]
  detectron's trailing overrides:
    run: python train.py --config-file r50.yaml --dist-url tcp://[[gpu001:5001|gpu117:5177]] SOLVER.IMS_PER_BATCH 16 OUTPUT_DIR out/%j
    files: {r50.yaml: "depth: 50"}
  mmengine's options:
    run: python train.py cfg/swin.py --launcher slurm --work-dir work/[[a|b]] --cfg-options randomness.seed=[[1|2]] env_cfg.dist_cfg.port=[[29501|29677]]
    files: {cfg/swin.py: "depth = 12"}
  vllm on a free port:
    run: vllm serve org/llm-8b --host [[gpu001|gpu117]] --port [[8001|8177]] --api-key [[k1|k2]] --tensor-parallel-size 2
  an evaluation of this week's checkpoint:
    run: lm_eval --model hf --model_args pretrained=runs/a/checkpoint-[[2000|9000]],dtype=bfloat16 --tasks arc --output_path ev/[[a|b]]
  jax's coordinator:
    run: bash -c 'python train.py --coordinator_address=[[gpu001|gpu117]].cluster.local:1234 --process_id=$SLURM_PROCID --workdir=/ck/[[a|b]]'
  a file store for the rendezvous:
    run: python train.py --init-method file:///shared/rdzv/[[0b7e4c1a-9f2d-4e55-8a31-6c0d2f9b7e10|d41c77e2-03ab-4f6e-b5c9-1e8a90f3c2d4]]
  infiniband name of the head node:
    run: bash -c 'export MASTER_ADDR=[[gpu001|gpu117]]-ib MASTER_PORT=[[11001|12177]]; exec python train.py'
  ranks exported in the string:
    run: bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID python train.py --log-file logs/%j.log'
  a nightly basecall:
    run: dorado basecaller hac /seq/[[20261225_0930|20270101_1002]]/pod5 --output-dir calls/%j
  amber's files for each job:
    run: pmemd.cuda -O -i md.in -p sys.prmtop -o md_%j.out -r md_%j.rst -x md_%j.nc
    files: {md.in: "nstlim=500000"}
  namd's log by redirection:
    run: bash -c 'namd3 +p8 +devices 0 stmv.namd > stmv.[[mon|fri]].log'
    files: {stmv.namd: "numsteps 5000"}
  alphafold's template date:
    run: apptainer run --nv af.sif --fasta_paths=t.fasta --max_template_date=[[2026-12-25|2027-01-01]] --output_dir=out/%j
    files: {af.sif: image}
  a docker container named after the job:
    run: docker run --rm --gpus all --name job-%j -e SEED=[[1|2]] lab/torch:2.4 python train.py
  pyxis with a container for each job:
    run: python train.py
    env: {GITM_PYXIS_IMAGE: "lab/torch:2.4", GITM_RUN_PYXIS_NAME: "train_%j"}
  timeout follows the time limit:
    run: timeout -s USR1 [[230m|1430m]] python train.py
  other cores and another card:
    run: taskset -c [[0-7|8-15]] env CUDA_VISIBLE_DEVICES=[[0|3]] python train.py
  a date with the day first:
    run: python train.py --snapshot snaps/[[25-12-2026|01-01-2027]]/
  a monthly batch:
    run: python train.py --input events/[[2026-11|2026-12]].parquet
  a wrapper that reads the seed and a folder:
    run: bash run.sh
    env: {SEED: "[[1|2]]", SAVE_DIR: "ck/[[a|b]]", DATA: /data/c4}
    files: {run.sh: 'python train.py --seed $SEED --save $SAVE_DIR --data $DATA --scratch $TMPDIR'}
  generated config with a dated output:
    run: python train.py --config gen.yaml
    files: {gen.yaml: "width: 512\nout: runs/[[2026-12-25|2027-01-01]]\n"}
  code copied for each job:
    run: python snap/%j/train.py --epochs 9
    files: {snap/%j/train.py: "import torch"}
  conda environment by name:
    run: conda run --no-capture-output -n lab python train.py --run_name [[a|b]]
  an equals sign this time:
    run: python train.py --lr[[ 0.1|=0.1]]
  random seed in camel case:
    run: ./solver --randomSeed [[1|2]] --outputDir [[a|b]]
    files: {solver: binary}
  a new compiler module only:
    run: python train.py
    env: {LOADEDMODULES: "cuda/12.6:git/[[2.40|2.45]]"}
different:
  torchtitan's config by variable:
    run: bash run.sh
    env: {CONFIG_FILE: llama.toml}
    files: {run.sh: 'torchrun train.py --job.config_file ${CONFIG_FILE}', llama.toml: "flavor = '[[8B|70B]]'"}
  edited script under a wrapper:
    run: bash run.sh
    files: {run.sh: "python train.py", train.py: "width = [[512|4096]]"}
  edited hydra config:
    run: python train.py --config-path conf --config-name gpt
    files: {conf/gpt.yaml: "layers: [[12|96]]"}
  edited arguments file:
    run: python train.py args.json
    files: {args.json: '{"model": "[[bert|t5]]"}'}
  edited config after cd:
    run: bash -c 'cd proj && python fit.py -c base.yml'
    files: {proj/fit.py: "", proj/base.yml: "width: [[1|2]]"}
  edited deck on stdin:
    run: bash -c 'pw.x < scf.in'
    files: {scf.in: "ecutwfc = [[30|120]]"}
  edited gromacs input:
    run: gmx mdrun -s md.tpr
    files: {md.tpr: "[[20000 atoms|2000000 atoms]]"}
  precision by a variable with a default:
    run: python train.py
    env: {PRECISION: "[[|bf16]]"}
    files: {train.py: "p = os.environ.get('PRECISION', 'fp32')"}
  a length by a variable:
    run: python train.py
    env: {MAX_TOKENS: "[[512|32768]]"}
    files: {train.py: 'n = int(os.getenv("MAX_TOKENS"))'}
  a cache type by a variable:
    run: python train.py
    env: {USE_KV_CACHE: "[[0|1]]"}
    files: {train.py: 'os.getenv("USE_KV_CACHE")'}
  a native program's variable:
    run: ./solver
    env: {GRID: "[[128|2048]]"}
    files: {solver: "\x7fELF\0GRID\0"}
  a variable that only the framework reads:
    run: python train.py
    env: {JAX_ENABLE_X64: "[[0|1]]"}
  arguments in a variable:
    run: bash -c 'python train.py $ARGS'
    env: {ARGS: "--seed 1 --layers [[12|48]]"}
  array index picks a line:
    run: bash -c 'python train.py $(sed -n ${SLURM_ARRAY_TASK_ID}p grid.txt)'
    env: {SLURM_ARRAY_TASK_ID: "[[1|2]]"}
  lora rank:
    run: python train.py --lora-rank [[8|256]] --output_dir a
  lora rank by a variable:
    run: python train.py
    env: {LORA_RANK: "[[8|256]]"}
    files: {train.py: 'os.environ["LORA_RANK"]'}
  output format:
    run: python train.py --output [[png|exr]]
  an experiment picks the config:
    run: python train.py experiment=[[mnist|imagenet]]
  a resolution that looks like a year:
    run: python train.py --size [[2048-10|2048-12]] --tile 2020x2020
  pipeline stages:
    run: python train.py --data prep/step[[1|2]]/x.h5
  another interpreter's packages:
    run: "[[venv|other]]/bin/python3.11 train.py"
    files: {other/bin/python3.11: "", other/lib/python3.11/site-packages/torch-2.6.0.dist-info/METADATA: ""}
  upgrade in a uv project:
    run: uv run train.py
    files: {.venv/bin/python: "", ".venv/lib/python3.12/site-packages/torch-[[2.4.0|2.6.0]].dist-info/METADATA": ""}
  upgrade in a conda environment:
    run: bash -c 'source ~/.bashrc; conda activate lab; python train.py'
    files: {.conda/envs/lab/bin/python: "", ".conda/envs/lab/lib/python3.10/site-packages/nvidia_cudnn_cu12-[[8.9.2|9.1.0]].dist-info/METADATA": ""}
  a dated docker tag:
    run: docker run --rm lab/torch:[[20260601|20261201]] python train.py
  another module in the string:
    run: bash -lc 'module load pytorch/[[2.1|2.6]] && python train.py'
  hosts double:
    run: mpirun --host [[gpu001:4|gpu117:4,gpu230:4]] python train.py
