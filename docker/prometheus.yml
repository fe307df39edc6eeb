global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# A service's name resolves to all of its containers, so scaling needs no change here.
scrape_configs:
  - job_name: intake
    authorization: { credentials_file: /run/secrets/http_token }
    dns_sd_configs: [{ names: [intake], type: A, port: 8080 }]
  - job_name: worker
    authorization: { credentials_file: /run/secrets/http_token }
    dns_sd_configs: [{ names: [worker], type: A, port: 8080 }]
