"""`vision-recipes quantize`: an export in 8-bit integers, kept only if it scores nearly as well."""
