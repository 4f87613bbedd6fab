"""The report on a diagnosis. `page` joins the parts that `gradients`, `activity` and `draws` make."""
