{{- if .Values.crds.install }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
