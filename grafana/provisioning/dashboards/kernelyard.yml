# Loads kernelyard.json, once it is copied into the folder below.
apiVersion: 1
providers:
  - name: kernelyard
    type: file
    options:
      path: /var/lib/grafana/dashboards/kernelyard
