_target_: cfxlab.latent.geometry.create_pixel_geometry
