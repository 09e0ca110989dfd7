# Mutual TLS for a Dask cluster. Put this in ~/.config/dask/ on the scheduler, the workers and the client,
# with certificates that one authority of yours has signed.
distributed:
  comm:
    default-scheme: tls
    require-encryption: true
    tls:
      ca-file: /etc/lrpipe/tls/ca.pem
      scheduler: {cert: /etc/lrpipe/tls/host.pem, key: /etc/lrpipe/tls/host.key}
      worker: {cert: /etc/lrpipe/tls/host.pem, key: /etc/lrpipe/tls/host.key}
      client: {cert: /etc/lrpipe/tls/host.pem, key: /etc/lrpipe/tls/host.key}
