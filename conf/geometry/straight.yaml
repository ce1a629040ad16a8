_target_: cfxlab.latent.geometry.create_straight_geometry
