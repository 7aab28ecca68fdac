# Training, on GPU workers that start when the job asks for them: kubectl apply -f infra/kubernetes/train.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: train, namespace: scorepipe}
spec:
  entrypoint: >-
    python jobs/train.py configs/train-gpus.yaml device=cuda autoscale=true workers=8 worker_cores=7
    input=s3://my-bucket/cifar10/train name=cifar10 checkpoints=s3://my-bucket/checkpoints
  backoffLimit: 3   # each retry resumes, on a new cluster
  shutdownAfterJobFinishes: true
  submitterPodTemplate:   # this pod outlives the cluster, and holds the job's log
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: submitter
          image: &image scorepipe:cuda
          securityContext: &unprivileged
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            limits: {cpu: 500m, memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: *unprivileged
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "2"}   # for reading the input; the other cores are the driver's
      template:
        spec:
          terminationGracePeriodSeconds: 150
          containers:
            - name: head
              image: *image
              securityContext: *unprivileged
              envFrom:
                - configMapRef: {name: scorepipe}
                - secretRef: {name: s3}
                - secretRef: {name: mlflow}
              resources:
                limits: {cpu: 4, memory: 16Gi}
              lifecycle:
                preStop:
                  exec: {command: [python, infra/stop_drivers.py]}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 2   # training waits for all of them
        template:
          spec:
            # There is no preStop hook: it would hold back the SIGTERM at which Ray drains the node.
            terminationGracePeriodSeconds: 150
            automountServiceAccountToken: false
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                securityContext: *unprivileged
                envFrom:
                  - configMapRef: {name: scorepipe}
                  - secretRef: {name: s3}
                resources:
                  # Within a pod, NCCL copies from GPU to GPU. Between pods it goes over TCP.
                  limits: {cpu: 28, memory: 96Gi, nvidia.com/gpu: 4}
