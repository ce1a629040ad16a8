_target_: cfxlab.latent.geometry.create_standard_geometry
depth: ${energy_layers}
