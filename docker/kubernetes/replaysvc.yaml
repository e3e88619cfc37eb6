# Two shards, at replaysvc-0.replaysvc:8000 and replaysvc-1.replaysvc:8000. Name your own image, then:
#   kubectl create configmap replaysvc --from-file=replay.yaml
#   kubectl apply -f docker/kubernetes/replaysvc.yaml
# Validated against the Kubernetes schema, but never run on a cluster.

apiVersion: v1
kind: Service
metadata:
  name: replaysvc
spec:
  # Headless: clients spread their load over the shards themselves.
  clusterIP: None
  # A shard keeps its name while it restores, so that no resolver caches its absence.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: replaysvc}
  ports:
    - {name: grpc, port: 8000, targetPort: grpc}
    - {name: admin, port: 8001, targetPort: admin}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replaysvc
spec:
  serviceName: replaysvc
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: replaysvc}
  template:
    metadata:
      labels: {app.kubernetes.io/name: replaysvc}
    spec:
      # For a save that is under way, and then the final one.
      terminationGracePeriodSeconds: 1800
      # Or a service named replaysvc could set REPLAYSVC_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: replaysvc:0.3.0
          env:
            - {name: REPLAYSVC_LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 8000}
            - {name: admin, containerPort: 8001}
          # /healthz answers during a restore, so no restore is too long. Only readiness waits.
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 15
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          # A full table gives nothing back, so the request is the limit.
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/replaysvc, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: replaysvc}}
        - {name: tmp, emptyDir: {sizeLimit: 64Mi}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        # Three generations, a save in progress, and up to 4 GiB of journal.
        resources:
          requests: {storage: 40Gi}
---
# Whoever reaches the gRPC port can clear a table. This holds only if the cluster's network
# plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: replaysvc
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: replaysvc}
  # With no egress rule, the server can call nobody.
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {replaysvc/client: "true"}
      ports:
        - {port: grpc, protocol: TCP}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: admin, protocol: TCP}
