_target_: cfxlab.report.tracking.NoLogger
