# Several CPU processes on one machine. MULTI_GPU is only the name of Accelerate's launcher for several processes:
# its MULTI_CPU needs MPI, and without it starts a single one. Where there are GPUs, set CUDA_VISIBLE_DEVICES to "".
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: all
