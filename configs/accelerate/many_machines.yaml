# Several machines that share the run folder. num_processes counts the GPUs of all of them.
# On each, add --machine_rank N --main_process_ip ADDRESS_OF_MACHINE_0.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
gpu_ids: all
main_process_port: 29500
rdzv_backend: static
same_network: true
