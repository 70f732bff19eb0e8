"""Authorities and certificates for the tests of TLS, from the openssl program."""

import subprocess


def openssl(*arguments):
    subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True)


class Identity:
    """A key, and a certificate for 127.0.0.1 that `signer` has signed, or else the key itself."""

    def __init__(self, folder, name, signer=None, signs=False):
        self.key, self.certificate = folder / f"{name}.key", folder / f"{name}.crt"
        extensions = [f"basicConstraints=critical,CA:{str(signs).upper()}"]
        extensions += ["keyUsage=keyCertSign" if signs else "subjectAltName=IP:127.0.0.1"]
        openssl(
            *["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"],
            *["-subj", f"/CN={name}", "-keyout", self.key, "-out", self.certificate],
            *[word for extension in extensions for word in ["-addext", extension]],
            *(["-CA", signer.certificate, "-CAkey", signer.key] if signer else []),
        )
