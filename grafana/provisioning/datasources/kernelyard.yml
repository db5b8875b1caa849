# The Prometheus server that runs with config/prometheus.yml.
apiVersion: 1
datasources:
  - name: Prometheus (kernelyard)
    uid: kernelyard-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # Keep this equal to the scrape interval: Grafana sizes the windows of rates from it.
      timeInterval: 5s
