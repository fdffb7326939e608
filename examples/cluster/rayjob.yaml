# Not run on Kubernetes. kubectl apply -f rayjob.yaml
# The image needs: pip install '.[ray,vllm]' 'ray[default]'. KubeRay submits through the job API, which plain ray lacks.
# The volume holds the config, the model cache and the run.
# No RDMA device is asked for, so NCCL and the weights go over the pod network. If your cluster has them, add its
# resource, such as rdma/hca, to the workers' limits, and the IPC_LOCK capability to their containers.
# If the job or its nodes fail, KubeRay makes a new cluster, and the same command resumes the run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardwise
spec:
  entrypoint: >-
    shardwise train /shared/config.yaml run.dir=/shared/runs/first checkpoint.minutes=20
    trainer.ranks=16 generator.replicas=16 launch.backend=ray launch.address=auto
    launch.nodes=3 launch.accelerators=8
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # the image's
    authOptions: {mode: token}  # KubeRay 1.6 makes the token, and gives it to every pod
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              env: &environment
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
              resources:
                limits: {cpu: 16, memory: 64Gi}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: YOUR_CLAIM}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                env: *environment
                volumeMounts: *mounts
                resources:
                  limits: {nvidia.com/gpu: 8, cpu: 64, memory: 800Gi}
            volumes: *volumes
