_target_: cfxlab.latent.geometry.create_robust_unit_geometry
depth: ${energy_layers}
