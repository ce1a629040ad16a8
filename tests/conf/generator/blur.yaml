_target_: tests.networks.Blur
