# gitm on Kubernetes 1.30 or later: kubectl apply -f deploy/gitm-operator.yaml. See docs/kubernetes.md.
apiVersion: v1
kind: Namespace
metadata:
  name: gitm-system
  labels:
    pod-security.kubernetes.io/enforce: privileged  # gitmd has a hostPath volume
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gitm-webhook, namespace: gitm-system}
---
# The webhook fills these two. They are made here, so that it needs no right to create or to read any other.
apiVersion: v1
kind: Secret
metadata: {name: gitm-webhook, namespace: gitm-system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: gitm-public-key, namespace: gitm-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gitm-webhook, namespace: gitm-system}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [gitm-webhook], verbs: [get, update]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gitm-public-key], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gitm-webhook, namespace: gitm-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gitm-webhook}
subjects: [{kind: ServiceAccount, name: gitm-webhook, namespace: gitm-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gitm-webhook}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gitm-webhook]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gitm-webhook}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gitm-webhook}
subjects: [{kind: ServiceAccount, name: gitm-webhook, namespace: gitm-system}]
---
# Dry runs here show the webhook whether a namespace without labels admits hostPath. The quota allows no real pod.
apiVersion: v1
kind: Namespace
metadata: {name: gitm-probe}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: gitm-probe, namespace: gitm-probe}
spec: {hard: {pods: "0"}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gitm-probe, namespace: gitm-probe}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gitm-probe, namespace: gitm-probe}
rules: [{apiGroups: [""], resources: [pods], verbs: [create]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gitm-probe, namespace: gitm-probe}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gitm-probe}
subjects: [{kind: ServiceAccount, name: gitm-webhook, namespace: gitm-system}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: gitmd, namespace: gitm-system}
data:
  gitmd.yaml: |
    state_dir: /var/lib/gitm-kubernetes
    kubernetes_key: /etc/gitm-webhook/key
    measure_peaks: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gitmd, namespace: gitm-system}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: gitmd}}
  template:
    metadata: {labels: {app.kubernetes.io/name: gitmd}}
    spec:
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      containers:
        - name: gitmd
          image: gitm:0.1.0
          command: [gitmd]
          env:
            - {name: GITM_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # NVML for all of the node's GPUs, with none of them allocated.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          resources:
            requests: {cpu: 50m, memory: 192Mi}
          securityContext:
            runAsUser: 0  # the kubelet makes hostPath folders as root
            runAsGroup: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gitm-kubernetes}
            - {name: config, mountPath: /etc/gitm, readOnly: true}
            - {name: key, mountPath: /etc/gitm-webhook, readOnly: true}
            - {name: run, mountPath: /run/gitm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, hostPath: {path: /var/lib/gitm-kubernetes, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: gitmd}}
        - {name: key, configMap: {name: gitm-public-key}}
        - {name: run, emptyDir: {}}  # the administrator's socket, which no other pod has
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gitm-webhook, namespace: gitm-system}
spec:
  replicas: 2
  selector: {matchLabels: {app.kubernetes.io/name: gitm-webhook}}
  template:
    metadata: {labels: {app.kubernetes.io/name: gitm-webhook}}
    spec:
      serviceAccountName: gitm-webhook
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: webhook
          image: gitm:0.1.0
          command: [gitm-webhook]
          ports: [{name: https, containerPort: 8443}]
          readinessProbe: {httpGet: {scheme: HTTPS, port: https, path: /healthz}}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata: {name: gitm-webhook, namespace: gitm-system}
spec:
  selector: {app.kubernetes.io/name: gitm-webhook}
  ports: [{port: 443, targetPort: https}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: gitm-webhook}
webhooks:
  - name: pods.gitm.internal
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gitm-webhook, namespace: gitm-system}  # the webhook adds caBundle and path
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 5
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, gitm-system, gitm-probe]}
    matchConditions:  # no other pod waits for the webhook, or is shown to it
      - name: annotated
        expression: has(object.metadata.annotations) && object.metadata.annotations.exists(key, key.startsWith('gitm/'))
      - name: new-or-another-image
        expression: >-
          oldObject == null ||
          object.spec.containers.map(each, each.image) != oldObject.spec.containers.map(each, each.image) ||
          (has(object.spec.initContainers) && has(oldObject.spec.initContainers) &&
           object.spec.initContainers.map(each, each.image) != oldObject.spec.initContainers.map(each, each.image))
