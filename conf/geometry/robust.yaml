_target_: cfxlab.latent.geometry.create_robust_geometry
depth: ${energy_layers}
