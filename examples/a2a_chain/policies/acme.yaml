# `sluiceway key new acme` adds a key here.
tenant: acme
allow: {models: [fast], agents: [triage, billing, writer]}
budget: {run: 0.05}
limits: {run_depth: 3}
pii: {upstream: reversible}
