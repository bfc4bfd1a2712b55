# JAX in 4Gi. It preallocates a fraction of the whole card, so that fraction must come from
# the grant. That takes a shell: kubelet expands $(NAME) before the grant exists.
apiVersion: v1
kind: Pod
metadata:
  name: jax
  annotations:
    mpshare.dev/memory: 4Gi
spec:
  restartPolicy: Never
  containers:
    - name: train
      image: example/jax-training
      command:
        - sh
        - -c
        - XLA_PYTHON_CLIENT_MEM_FRACTION="$MPSHARE_GRANTED_FRACTION" exec python3 train.py
