# Model-labelled. Each entry is two submissions: [[this week|next week]]; %j is the job's id.
# "different" means that a setting proved on one side must be verified again on the other.
same:
  head node's address:
    run: torchrun --nnodes 2 --nproc_per_node 4 --rdzv_id [[18211|902]] --rdzv_backend c10d --rdzv_endpoint [[10.1.0.4|10.1.7.19]]:29500 train.py 50 10
  port made from the job id:
    run: python train.py --master-addr [[gpu001|gpu117]] --master-port [[11001|12177]] --lr 3e-4
  accelerate across nodes:
    run: accelerate launch --multi_gpu --num_processes 8 --num_machines 2 --main_process_ip [[gpu001|gpu117]] --main_process_port 29500 train.py --mixed_precision fp16 --output_dir out/%j
  deepspeed with a hostfile for each job:
    run: deepspeed -H hosts.%j --master_port [[6001|6177]] --no_local_rank train.py --deepspeed ds.json
    files: {ds.json: '{"zero": 2}', hosts.%j: "[[gpu001|gpu117]] slots=4"}
  mpirun with its hosts:
    run: mpirun -np 8 -H [[gpu001:4,gpu002:4|gpu117:4,gpu230:4]] --bind-to none -x NCCL_DEBUG=INFO --mca pml ob1 python train.py
  ray's head by name:
    run: python train.py --redis [[gpu001|gpu117]]:6379 --workers 8
  a server's URL:
    run: python train.py --base-url http://[[gpu001:8001|gpu117:8177]]/v1
  role named after the host:
    run: torchrun --role [[gpu001|gpu117]] --tee 3 --nproc-per-node 8 train.py
  dated log folder:
    run: python train.py --tensorboard-dir tb/[[2026-12-25_09-30-00|2027-01-01_10-02-11]] --epochs 90
  dated input:
    run: python train.py --input /data/scans/[[2026/12/25|2027/01/01]]/frames.h5
  a week's range:
    run: python train.py --start [[2026-12-18|2026-12-25]] --end [[2026-12-25|2027-01-01]]
  run named by the epoch:
    run: python train.py --tag run-[[1798190000|1798794811]]
  config named after the job:
    run: python train.py --deepspeed_config ./ds_config.%j.json
    files: {ds_config.%j.json: '{"train_micro_batch_size_per_gpu": 4}'}
  config that holds the job id:
    run: python train.py --config cfg_%j.yaml
    files: {cfg_%j.yaml: "width: 512\nout: runs/%j\n"}
  config from mktemp:
    run: python train.py --config tmp/tmp.[[Xk3P9qLm2a|b7RtY0cVwe]]/c.yaml
    files: {"tmp/tmp.[[Xk3P9qLm2a|b7RtY0cVwe]]/c.yaml": "width: 512"}
  data staged under the job's scratch:
    run: python train.py --data /local/job_%j/imagenet
  seeds:
    run: python train.py --seed [[1|2]] --data_seed=[[7|8]]
  hydra overrides:
    run: python train.py model=vit seed=[[1|2]] hydra.run.dir=out/[[a|b]] +logger.wandb.name=[[brisk-sun|calm-sea]]
  checkpoint to resume from:
    run: python train.py --resume_from_checkpoint out/checkpoint-[[500|12000]]
  first run has nothing to resume:
    run: python train.py --epochs 90 [[|--resume out/last.pt]]
  lightning's checkpoint:
    run: python train.py fit --ckpt_path ck/epoch=[[3-step=4000|11-step=12000]].ckpt
  megatron's folders and time limit:
    run: python train.py --num-layers 24 --save ck/%j --load ck/%j --exit-duration-in-mins [[230|1190]]
  time limit in the script:
    door: batch
    run: ./slurm_script
    files: {slurm_script: "#!/bin/bash\n#SBATCH --time=[[04:00:00|08:00:00]]\n./solver big.dat\n"}
  dated job name:
    door: batch
    run: ./slurm_script
    env: {SLURM_JOB_NAME: "nightly-[[20261225|20270101]]"}
    files: {slurm_script: "#!/bin/bash\n./solver big.dat\n"}
  array index as a seed:
    run: python train.py --seed [[3|4]] --out res/%j_[[3|4]].json
    env: {SLURM_ARRAY_TASK_ID: "[[3|4]]", SLURM_ARRAY_JOB_ID: "%j"}
  array index as a seed, in a shell string:
    run: bash -c 'python train.py --seed $SLURM_ARRAY_TASK_ID'
    env: {SLURM_ARRAY_TASK_ID: "[[3|4]]"}
  array index as a seed, read by the program:
    run: python train.py
    env: {SLURM_ARRAY_TASK_ID: "[[3|4]]"}
    files: {train.py: "torch.manual_seed(int(os.environ['SLURM_ARRAY_TASK_ID']))"}
  first step is hostname:
    run: hostname --ip-address
  whole command in bash -c:
    run: bash -c 'source venv/bin/activate && torchrun --node_rank $SLURM_PROCID --master_addr [[gpu001|gpu117]] train.py --seed [[1|2]] 2>&1 | tee logs/%j.txt'
  launcher and arguments in variables:
    run: bash -c '$LAUNCHER --node_rank $SLURM_PROCID $CMD'
    env: {LAUNCHER: "torchrun --nproc_per_node 8 --master_port [[6001|6177]]", CMD: "train.py --seed [[1|2]] --layers 24"}
  a banner with the date:
    run: bash -c 'echo START [[Fri Dec 25 09:30:00 UTC 2026|Fri Jan  1 10:02:11 UTC 2027]]; python train.py'
  a retry loop:
    run: bash -c 'for try in 1 2 3; do python train.py --seed [[1|2]] && break; done'
  no srun at all:
    door: python
    run: venv/bin/python -u train.py --output_dir runs/[[monday|friday]]
  program reads its rank, address and token:
    run: python train.py
    env: {MASTER_ADDR: "[[gpu001|gpu117]]", MASTER_PORT: "[[11001|12177]]", RANK: "[[0|1]]", HF_TOKEN: "[[hf_a|hf_b]]", OUTPUT_DIR: "[[a|b]]"}
    files: {train.py: "for n in ('MASTER_ADDR', 'MASTER_PORT', 'RANK', 'HF_TOKEN', 'OUTPUT_DIR'): os.environ[n]"}
  a variable that the program does not read:
    run: python train.py
    env: {MODEL: "[[bert|vit]]", SSH_CLIENT: "[[a|b]]"}
  same image, new bind:
    run: apptainer exec --nv -B /scratch/%j:/work torch.sif python train.py --seed [[1|2]]
    files: {torch.sif: image}
  new prompts in the same file:
    run: python train.py --prompts prompts.json
    files: {prompts.json: '["[[one|two]]"]'}
  an unrelated package is installed:
    run: python train.py
    files: {"venv/lib/python3.11/site-packages/[[tqdm-4.66.0|tqdm-4.67.1]].dist-info/METADATA": ""}
  gromacs continues:
    run: mpirun -np 4 --oversubscribe gmx_mpi mdrun -s md.tpr -maxh [[3.9|23.9]] -nb gpu
  options in another order:
    run: python train.py [[--lr 0.1 --epochs 9|--epochs 9 --lr 0.1]]
different:
  model chosen by a variable:
    run: python train.py
    env: {MODEL: "[[bert|vit]]"}
    files: {train.py: 'name = os.environ["MODEL"]'}
  model chosen by a variable, in a shell string:
    run: bash -c 'python train.py --model $MODEL'
    env: {MODEL: "[[bert|vit]]"}
  model chosen by a variable, in a wrapper:
    run: bash run.sh
    env: {MODEL: "[[bert|vit]]"}
    files: {run.sh: 'python train.py --model "${MODEL:-bert}"'}
  model chosen by a variable, in a config:
    run: python train.py --config c.yaml
    env: {ARCH: "[[bert|vit]]"}
    files: {c.yaml: "model: ${oc.env:ARCH}"}
  model chosen by env:
    run: env MODEL=[[bert|vit]] python train.py
  model chosen by the job's name:
    run: bash -c 'python train.py --model $SLURM_JOB_NAME'
    env: {SLURM_JOB_NAME: "[[bert|vit]]"}
  one script and job name, model as an argument:
    door: batch
    run: ./slurm_script [[bert|vit]]
    env: {SLURM_JOB_NAME: train}
    files: {slurm_script: "#!/bin/bash\n./solver $1\n"}
  one script and job name, model exported:
    door: batch
    run: ./slurm_script
    env: {SLURM_JOB_NAME: train, model: "[[bert|vit]]"}
    files: {slurm_script: "#!/bin/bash\n./solver $model\n"}
  edited config:
    run: python train.py --config c.yaml
    files: {c.yaml: "width: [[512|4096]]"}
  edited config named after the job:
    run: python train.py --deepspeed ds_%j.json
    files: {ds_%j.json: '{"zero": [[1|3]]}'}
  edited positional config:
    run: python train.py configs/mask_rcnn.py --work-dir out
    files: {configs/mask_rcnn.py: "depth = [[50|101]]"}
  edited launcher config:
    run: accelerate launch --config_file acc.yaml train.py
    files: {acc.yaml: "mixed_precision: [[no|bf16]]"}
  edited input deck:
    run: mpirun -np 4 lmp -k on g 4 -sf kk -in in.melt
    files: {in.melt: "region box block 0 [[20|200]]"}
  edited script:
    run: python train.py
    files: {train.py: "width = [[512|4096]]"}
  new image tag under pyxis:
    run: python train.py
    env: {GITM_PYXIS_IMAGE: "nvcr.io#nvidia/pytorch:[[24.07|25.01]]-py3"}
  new dated image:
    run: apptainer exec --nv torch_[[2026-06-01|2026-12-01]].sif python train.py
  image rebuilt in place:
    run: singularity exec --nv torch.sif python train.py
    files: {torch.sif: "[[old|a newer one]]"}
  new framework:
    run: python train.py
    files: {"venv/lib/python3.11/site-packages/jax-[[0.4.30|0.5.0]].dist-info/METADATA": ""}
  new framework under torchrun:
    run: torchrun --standalone train.py
    files: {"venv/lib/python3.11/site-packages/triton-[[3.0.0|3.2.0]].dist-info/METADATA": ""}
  new CUDA module:
    run: ./solver
    env: {LOADEDMODULES: "gcc/12:cuda/[[12.2|12.6]]"}
    files: {solver: binary}
  array index picks a config:
    run: python train.py --config sweep/[[3|4]].yaml
    env: {SLURM_ARRAY_TASK_ID: "[[3|4]]"}
  array index picks a config, in the program:
    run: python train.py
    env: {SLURM_ARRAY_TASK_ID: "[[3|4]]"}
    files: {train.py: "config = GRID[int(os.getenv('SLURM_ARRAY_TASK_ID'))]"}
  array index in arithmetic:
    run: bash -c 'python train.py --width $((128 << SLURM_ARRAY_TASK_ID))'
    env: {SLURM_ARRAY_TASK_ID: "[[3|4]]"}
  batch size:
    run: python train.py --batch-size [[32|256]] --seed 1
  ranks on a node:
    run: torchrun --nproc_per_node [[2|8]] train.py
  tasks in the step:
    run: python train.py
    env: {SLURM_STEP_NUM_TASKS: "[[2|8]]"}
  a dated model:
    run: python train.py --model org/coder-[[2025-03-01|2026-09-15]]
  a week against a year:
    run: python train.py --start-date [[2026-12-18|2025-12-25]] --end-date 2026-12-25
  an optimizer after -o:
    run: python train.py -o [[sgd|lamb]]
  fan-out:
    run: python train.py --fan-out [[5,5|25,25,25]]
  a switch before the config:
    run: python train.py --resume [[small|large]].yaml
  another checkpoint to evaluate:
    run: python train.py --checkpoint [[llama-7b|llama-70b]]/model.pt
  another module:
    run: torchrun --standalone -m [[lab.pretrain|lab.evaluate]]
  another MPI transport:
    run: mpirun --mca btl [[tcp|vader]] ./solver
    files: {solver: binary}
