from warmpix import doctor

PROGRAMS = tuple(doctor.PROGRAMS.values())
