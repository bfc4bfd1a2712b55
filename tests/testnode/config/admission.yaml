apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
{{- if eq .Layout "gke"}}
# GKE admits a critical pod only into a namespace that has a quota for such pods.
plugins:
  - name: ResourceQuota
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: ResourceQuotaConfiguration
      limitedResources:
        - resource: pods
          matchScopes:
            - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end}}
