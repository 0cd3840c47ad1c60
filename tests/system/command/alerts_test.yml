# For promtool test rules: each rule fires for the host "bad", and none for "good".
rule_files: [../../../systemd/alerts.yml]
evaluation_interval: 65m
tests:
  - interval: 1m
    input_series:
      - { series: 'fabsock_handbacks_total{instance="bad",reason="link-failed"}', values: 0+0x1490 1+0x10 }
      - { series: 'fabsock_streams{instance="bad",path="kernel",reason="descriptors"}', values: 3+0x1500 }
      - { series: 'fabsock_streams{instance="bad",path="kernel",reason="wrong-key"}', values: 3+0x1500 }
      - { series: 'fabsock_settings_refused{instance="bad",program="nginx"}', values: 1+0x1500 }
      - { series: 'fabsock_switched_off{instance="bad",program="nginx"}', values: 1+0x1500 }
      - { series: 'node_textfile_mtime_seconds{instance="bad",file="/var/lib/fabsock.prom"}', values: 0+0x1500 }
      - { series: 'fabsock_handbacks_total{instance="good",reason="link-failed"}', values: 7+0x1500 }
      - { series: 'fabsock_handbacks_total{instance="good",reason="closed"}', values: 0+9x1500 }
      - { series: 'fabsock_streams{instance="good",path="kernel",reason="no-key"}', values: 3+0x1500 }
      - { series: 'fabsock_settings_refused{instance="good",program="nginx"}', values: 0+0x1500 }
      - { series: 'fabsock_switched_off{instance="good",program="nginx"}', values: 0+0x1400 1+0x100 }
      - { series: 'node_textfile_mtime_seconds{instance="good",file="/var/lib/fabsock.prom"}', values: 0+60x1500 }
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 1495m
        exp_samples:
          - { labels: '{instance="bad"}', value: 6 }
