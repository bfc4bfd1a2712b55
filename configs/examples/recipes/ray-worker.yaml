# A Ray node with 8Gi on each of two GPUs, for tasks that take one GPU each. Ray shows such a
# task one GPU, and the driver ignores a limit that names a second. So the limit names device 0 alone.
apiVersion: v1
kind: Pod
metadata:
  name: ray-worker
  annotations:
    mpshare.dev/memory: 8Gi
    mpshare.dev/gpus: "2"
spec:
  containers:
    - name: worker
      image: example/ray-worker
      command:
        - sh
        - -c
        - CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=${MPSHARE_GRANTED_MEMORY}M" exec ray start --address=ray-head:6379 --num-gpus=2 --block
