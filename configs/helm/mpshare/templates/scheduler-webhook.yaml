{{- /* A CEL test that the metadata at this path has an annotation that asks for a share. */}}
{{- define "mpshare.asks" -}}
has({{ . }}.metadata) && has({{ . }}.metadata.annotations) && {{ . }}.metadata.annotations.exists(key, key.startsWith("mpshare.dev/"))
{{- end }}

{{- $webhook := .Values.scheduler.webhook }}
{{- if and .Values.scheduler.enabled $webhook.enabled }}
{{- $name := printf "%s-webhook" (include "mpshare.fullname" .) }}
{{- $clusterName := printf "%s-webhook" (include "mpshare.clusterName" .) }}
{{- $mode := include "mpshare.schedulerMode" . }}
{{- if semverCompare "< 1.28.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "scheduler.enabled needs Kubernetes 1.28, which can keep a webhook from the pods that ask for nothing" }}
{{- end }}
{{- if ne $mode "totals" }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mpshare.dev
  labels: {{- include "mpshare.labels" . | nindent 4 }}
spec:
  selectors:
    - cel:
        # Without the last test, a claim for all of a GPU's memory would be content with none.
        expression: >-
          device.driver == "mpshare.dev" && device.attributes["mpshare.dev"].state == "ready" &&
          device.capacity["mpshare.dev"].memory.isGreaterThan(quantity("0"))
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $clusterName }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
webhooks:
  {{- range $kind := list "pods" "changes" "workloads" "cronjobs" }}
  - name: {{ $kind }}.mpshare.dev
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    clientConfig:
      {{- if $webhook.url }}
      url: {{ printf "%s/admit" (trimSuffix "/" $webhook.url) | quote }}
      {{- else }}
      service: {name: {{ $name }}, namespace: {{ $.Release.Namespace }}, port: {{ $webhook.port }}, path: /admit}
      {{- end }}
    {{- if eq $kind "pods" }}
    failurePolicy: {{ $webhook.failurePolicy }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    matchConditions:
      - {name: asks, expression: {{ include "mpshare.asks" "object" | quote }}}
      - {name: not-static, expression: '!("kubernetes.io/config.mirror" in object.metadata.annotations)'}
    {{- else }}
    # The rest only refuse early, so nothing waits for them.
    failurePolicy: Ignore
    timeoutSeconds: 3
    {{- end }}
    {{- if eq $kind "changes" }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    objectSelector:
      matchExpressions: [{key: scheduler.mpshare.dev/mode, operator: Exists}]
    matchConditions:
      - {name: annotated, expression: "!has(object.metadata.annotations) || object.metadata.annotations != oldObject.metadata.annotations"}
    {{- else if eq $kind "workloads" }}
    rules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
    matchConditions:
      - {name: asks, expression: {{ include "mpshare.asks" "object.spec.template" | quote }}}
    {{- else if eq $kind "cronjobs" }}
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs], operations: [CREATE, UPDATE]}
    matchConditions:
      - {name: asks, expression: {{ include "mpshare.asks" "object.spec.jobTemplate.spec.template" | quote }}}
    {{- end }}
  {{- end }}
---
# The webhook keeps its certificate here.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get, update]}
  # The replicas elect a leader. RBAC can't limit a creation to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterName }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [{{ $clusterName }}], verbs: [get, update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if ne $mode "totals" }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], resourceNames: [mpshare.dev], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch, create, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [list, watch, create, delete]}
  {{- end }}
  {{- if ne $mode "dra" }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- if .Values.scheduler.evictAfter }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterName }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterName }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "mpshare.selectorLabels" . | nindent 4 }}
    app.kubernetes.io/component: webhook
  ports:
    - {port: {{ $webhook.port }}, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "mpshare.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: webhook
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mpshare.labels" . | nindent 4 }}
spec:
  replicas: {{ $webhook.replicas }}
  {{- if $webhook.hostNetwork }}
  # A new pod may need the old one's port.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels:
      {{- include "mpshare.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: webhook
  template:
    metadata:
      labels:
        {{- include "mpshare.selectorLabels" . | nindent 8 }}
        app.kubernetes.io/component: webhook
        {{- include "mpshare.strings" .Values.podLabels | indent 8 }}
      annotations:
        checksum/config: {{ toYaml .Values.config | sha256sum | quote }}
        {{- include "mpshare.strings" .Values.podAnnotations | indent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      hostNetwork: {{ $webhook.hostNetwork }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- include "mpshare.strings" $webhook.nodeSelector | indent 8 }}
      tolerations: {{- toYaml $webhook.tolerations | nindent 8 }}
      containers:
        - name: webhook
          {{- include "mpshare.image" . | nindent 10 }}
          command: [/usr/local/bin/mpshare-dra, webhook]
          args:
            - -mode={{ $mode }}
            - -address=:{{ $webhook.port }}
            - -secret={{ $name }}
            - -lease={{ $name }}
            - -namespace={{ .Release.Namespace }}
            - -configuration={{ $clusterName }}
            - -evict-after={{ .Values.scheduler.evictAfter | default "0" }}
            - -log-level={{ .Values.log.level }}
            - -log-format={{ .Values.log.format }}
          ports:
            - {name: https, containerPort: {{ $webhook.port }}}
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.scheduler.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/mpshare, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "mpshare.fullname" . }}}
{{- end }}
