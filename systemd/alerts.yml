# Prometheus's alert rules for `fabsock metrics`. None of these means lost bytes: the streams go on over kernel TCP.
groups:
  - name: fabsock
    rules:
      - alert: FabsockLinksFail
        expr: >-
          sum without (pid) (increase(fabsock_handbacks_total{reason=~"link-failed|peer-broken"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Links of {{ $labels.program }} on {{ $labels.instance }} end with the reason {{ $labels.reason }}"
          description: "Check the network and the firewall, and try the path with fabsock bench."

      - alert: FabsockShortOfResources
        expr: >-
          sum without (pid) (increase(fabsock_handbacks_total{reason=~"memory|memlock|descriptors"}[10m])) > 0
          or sum without (pid, path) (min_over_time(fabsock_streams{reason=~"memory|memlock|descriptors"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Streams of {{ $labels.program }} on {{ $labels.instance }} are short of {{ $labels.reason }}"
          description: "Raise the limit that REASONS in fabsock(7) names."

      - alert: FabsockKeyUnusable
        expr: >-
          sum without (pid, path) (fabsock_streams{reason=~"(bad|open|wrong|unreadable)-key|key-owner"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Streams of {{ $labels.program }} on {{ $labels.instance }} have the reason {{ $labels.reason }}"
          description: "Run fabsock doctor as the program's user."

      - alert: FabsockSettingsRefused
        expr: sum without (pid, program) (fabsock_settings_refused) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Processes on {{ $labels.instance }} started with a bad setting"
          description: "fabsock status --processes shows the mistake. Correct it, and restart them."

      - alert: FabsockLeftOff
        expr: sum without (pid, program) (fabsock_switched_off) > 0
        for: 1d
        labels:
          severity: info
        annotations:
          summary: "Processes on {{ $labels.instance }} have been switched off for a day"
          description: "fabsock on --all switches them on."

      - alert: FabsockMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~"(.*/)?fabsock.prom"} > 300
        labels:
          severity: warning
        annotations:
          summary: "fabsock's metrics on {{ $labels.instance }} are over five minutes old"
          description: "See systemctl status fabsock-metrics.timer fabsock-metrics.service."
