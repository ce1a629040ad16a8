_target_: cfxlab.report.tracking.WandbLogger
mode: ${oc.env:WANDB_MODE,offline}
project: ${oc.env:WANDB_PROJECT,cfxlab}
entity: null
