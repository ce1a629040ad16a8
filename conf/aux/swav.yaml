_target_: cfxlab.models.networks.auxiliary.load_swav
checkpoint: https://dl.fbaipublicfiles.com/deepcluster/swav_800ep_pretrain.pth.tar
