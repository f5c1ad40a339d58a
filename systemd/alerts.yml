# Alert rules for Prometheus. They expect the daemons to be scraped as the job "gradbus".
groups:
  - name: gradbus
    rules:
      - alert: GradbusJobStalled
        expr: gradbus_stall_seconds > 120
        labels: {severity: warning}
        annotations:
          summary: "A job of user {{ $labels.uid }} on {{ $labels.instance }} is stalled"
          description: "Run 'gradbus status --stacks' there to see which rank it waits for, and where."
      - alert: GradbusSlowRank
        expr: gradbus_straggler_cost_ratio > 0.2
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A job of user {{ $labels.uid }} loses up to {{ $value | humanizePercentage }} of its time to one rank"
          description: "Run 'gradbus status' on {{ $labels.instance }} to see which."
      - alert: GradbusJobFailed
        expr: increase(gradbus_failed_jobs_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "A job of user {{ $labels.uid }} has failed on {{ $labels.instance }}"
          description: "'gradbus status' there gives the cause."
      - alert: GradbusNodeLost
        expr: increase(gradbus_cluster_lost_nodes_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a node in mid-job"
          description: "'journalctl -u gradbus' there names it."
      - alert: GradbusCoordinatorUnreachable
        expr: gradbus_cluster_admitted == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its coordinator"
          description: "Joins and rounds across nodes wait. Run 'gradbus doctor' there."
      - alert: GradbusDaemonDown
        expr: up{job="gradbus"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} does not answer"
          description: "See 'systemctl status gradbus' there."
