# Model-labelled, in the format of first.yaml. Written after the changes for second.yaml.
same:
  llama-factory with a fixed config:
    run: llamafactory-cli train sft.yaml output_dir=saves/[[a|b]]
    files: {sft.yaml: "lora_rank: 8"}
  ultralytics names its run:
    run: yolo detect train data=coco.yaml epochs=100 project=runs name=[[exp_20261225|exp_20270101]] seed=[[0|1]]
  whisper on the day's audio:
    run: whisper calls/[[2026-12-25|2027-01-01]].wav --model large-v3 --output_dir t/[[a|b]]
  colabfold's positional output:
    run: colabfold_batch --num-recycle 3 in.fasta out/%j
  relion's numbered job:
    run: mpirun -n 5 relion_refine_mpi --o Refine3D/job[[021|034]]/run --i particles.star --gpu
  open clip resumes:
    run: torchrun --nproc_per_node 4 -m open_clip_train.main --model ViT-B-32 --resume [[latest|logs/a/epoch_7.pt]] --name run-%j
  sglang across nodes:
    run: bash -c 'python -m sglang.launch_server --tp 16 --dist-init-addr [[gpu001|gpu117]]:5000 --node-rank $SLURM_NODEID'
  a ray worker:
    run: ray start --address [[10.0.0.4|10.0.9.2]]:6379 --num-gpus 4 --temp-dir /tmp/ray_%j --block
  horovod's hosts:
    run: horovodrun -np 8 -H [[gpu001:4,gpu002:4|gpu117:4,gpu230:4]] python train.py
  openmm restarts:
    run: python train.py --state md/state_[[12|13]].xml --steps 5000000
  singularity with a shell string:
    run: singularity exec --nv --overlay env.ext3:ro cuda.sif /bin/bash -c 'source /ext3/env.sh; python train.py --seed [[1|2]] --log_dir l/%j'
    files: {cuda.sif: image}
  lightning's logger version:
    run: python train.py fit --trainer.logger.version %j --seed_everything [[1|2]]
  maxtext's run:
    run: python train.py base.yml run_name=[[a|b]] base_output_directory=/out/[[2026-12-25|2027-01-01]] per_device_batch_size=4
    files: {base.yml: "emb_dim: 2048"}
  lammps with a seed:
    run: lmp -in in.lj -var seed [[1|2]] -log log.%j
    files: {in.lj: "run 1000"}
  a requeued job:
    run: bash run.sh
    env: {SLURM_RESTART_COUNT: "[[|2]]"}
    files: {run.sh: 'echo $SLURM_RESTART_COUNT $HOSTNAME; python train.py'}
different:
  edited dataset description:
    run: yolo detect train data=set.yaml
    files: {set.yaml: "nc: [[3|800]]"}
  edited gin file:
    run: python train.py --gin_file=t5.gin --gin.MODEL_DIR=out
    files: {t5.gin: "LAYERS = [[6|24]]"}
  edited imported module:
    run: python train.py
    files: {train.py: "import model", model.py: "WIDTH = [[512|4096]]"}
  edited vasp input:
    run: mpirun -np 4 vasp_std
    files: {INCAR: "ENCUT = [[300|800]]"}
  edited sourced settings:
    run: bash -c 'source settings.sh && python train.py'
    files: {settings.sh: "export SIZE=[[1|64]]"}
  array index picks a model in the script:
    door: batch
    run: ./slurm_script
    env: {SLURM_ARRAY_TASK_ID: "[[0|1]]"}
    files: {slurm_script: "#!/bin/bash\nM=(a b)\n./solver ${M[SLURM_ARRAY_TASK_ID]}\n"}
  variable passed into a container:
    run: apptainer exec --env MODEL=[[a|b]] t.sif python train.py
  tensor parallelism:
    run: vllm serve org/llm --tensor-parallel-size [[1|4]] --port 8000
  another served model:
    run: vllm serve org/llm-[[8b|70b]]
  sequence length by a variable:
    run: bash run.sh
    env: {SEQ_LEN: "[[2048|32768]]"}
    files: {run.sh: 'python train.py --seq-length $SEQ_LEN'}
  more cards:
    run: env CUDA_VISIBLE_DEVICES=[[0|0,1,2,3]] python train.py
  resuming another model:
    run: python train.py --eval --resume zoo/[[deit_tiny|deit_base]].pth
  new transformers under accelerate:
    run: python -m accelerate.commands.launch train.py
    files: {"venv/lib/python3.11/site-packages/transformers-[[4.44.0|4.51.3]].dist-info/METADATA": ""}
  another subcommand:
    run: python train.py [[fit|predict]] --seed 1
  cpus for each task:
    run: python train.py
    env: {SLURM_CPUS_PER_TASK: "[[1|2]]"}
