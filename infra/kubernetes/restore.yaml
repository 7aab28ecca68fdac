# Restoration, on GPU workers that start when the job asks for them: kubectl apply -f infra/kubernetes/restore.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: restore, namespace: scorepipe}
spec:
  entrypoint: >-
    python jobs/restore.py configs/restore-gpus.yaml device=cuda autoscale=true workers=8 worker_cores=7
    input=s3://my-bucket/measurements output=s3://my-bucket/restored model=models:/cifar10@champion recheck=false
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
        maxReplicas: 8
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
                  limits: {cpu: 7, memory: 24Gi, nvidia.com/gpu: 1}
