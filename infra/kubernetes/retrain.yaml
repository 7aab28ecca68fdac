# Nightly retraining that never overlaps: kubectl apply -f infra/kubernetes/retrain.yaml
# KubeRay's RayCronJob has no concurrency policy, so a CronJob runs a copy of this suspended RayJob.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: retrain-template, namespace: scorepipe}
spec:
  suspend: true
  entrypoint: >-
    python jobs/retrain.py configs/retrain.yaml device=cuda autoscale=true workers=2 worker_cores=7
    input=s3://my-bucket/photos name=nightly checkpoints=s3://my-bucket/checkpoints
  activeDeadlineSeconds: 82800   # a run that never gets its GPUs fails before the next is due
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
        maxReplicas: 1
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
                  limits: {cpu: 14, memory: 48Gi, nvidia.com/gpu: 2}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: retrain, namespace: scorepipe}
spec:
  schedule: 0 3 * * *
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 0   # the RayJob has retries of its own
      template:
        spec:
          serviceAccountName: retrain
          restartPolicy: Never
          containers:
            - name: run
              image: scorepipe:cuda
              command: [python, infra/run_rayjob.py, retrain]
              securityContext:
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
                seccompProfile: {type: RuntimeDefault}
              resources:
                limits: {cpu: 100m, memory: 128Mi}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: retrain, namespace: scorepipe}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: retrain, namespace: scorepipe}
rules:
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [get], resourceNames: [retrain-template]}
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [get, delete], resourceNames: [retrain]}
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [create]}   # Kubernetes cannot limit this verb to a name
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: retrain, namespace: scorepipe}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: retrain}
subjects:
  - {kind: ServiceAccount, name: retrain, namespace: scorepipe}
