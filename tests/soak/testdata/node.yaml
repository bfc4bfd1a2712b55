# The tenants use the first three cards. The L4s are kept booked by the witnesses.
driver: "580.126.09"
gpus:
  - uuid: GPU-5d0664e8-1a0a-56c2-9302-cb4775848a5e
    model: NVIDIA A10
    memory: 23028Mi
    sms: 72
    capability: "8.6"
    minor: 0
  - uuid: GPU-d4629bb8-4a49-57bf-8ea9-b4c6efe41c17
    model: NVIDIA A100-SXM4-80GB
    memory: 81920Mi
    sms: 108
    capability: "8.0"
    minor: 1
  - uuid: GPU-df771a33-9c81-5ad9-8b1b-460789c8766c
    model: Tesla T4
    memory: 15360Mi
    sms: 40
    capability: "7.5"
    minor: 2
  - uuid: GPU-50a40003-dd96-5def-8873-f41d664b9b28
    model: NVIDIA L4
    memory: 23034Mi
    sms: 58
    capability: "8.9"
    minor: 3
  - uuid: GPU-50a40004-dd96-5def-8873-f41d664b9b28
    model: NVIDIA L4
    memory: 23034Mi
    sms: 58
    capability: "8.9"
    minor: 4
  - uuid: GPU-50a40005-dd96-5def-8873-f41d664b9b28
    model: NVIDIA L4
    memory: 23034Mi
    sms: 58
    capability: "8.9"
    minor: 5
