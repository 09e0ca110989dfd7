# lrpipe's flows for a team's Prefect server. Install lrpipe where the worker runs, then:
#
#   export PREFECT_SERVER_ANALYTICS_ENABLED=false DO_NOT_TRACK=1   # Prefect's telemetry is otherwise on
#   prefect worker start --pool lrpipe --type process
#   LRPIPE_WORKSPACE=/srv/lrpipe/ws prefect deploy --all --prefect-file deploy/prefect.yaml
#
# Workers start in a temporary folder, so every path must be absolute, or a URL.
name: lrpipe
pull: []

deployments:
  - name: nightly
    entrypoint: lrpipe_flows.pipeline:retrain
    description: Learn whatever is new, every night and on each lrpipe.files.arrived event.
    parameters:
      workspace: "{{ $LRPIPE_WORKSPACE }}"
      settle: false  # true leaves a file that may be half written for the next run
    schedules:
      - cron: "0 2 * * *"
    triggers:
      - type: event
        expect: [lrpipe.files.arrived]
        match:
          prefect.resource.name: "{{ $LRPIPE_WORKSPACE }}"
    work_pool:
      name: lrpipe

  - name: batch
    entrypoint: lrpipe_flows.pipeline:score
    description: Write predictions with the live model. Give `data` and `out` when starting a run.
    parameters:
      model: "{{ $LRPIPE_WORKSPACE }}"
    work_pool:
      name: lrpipe
