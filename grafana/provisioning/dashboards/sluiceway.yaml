apiVersion: 1
providers:
  - name: Sluiceway
    folder: Sluiceway
    type: file
    options:
      path: /etc/grafana/dashboards
